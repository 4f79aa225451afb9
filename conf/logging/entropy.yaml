defaults:
  - default
  - _self_

entropy: true # in the results for each token, and in the log for each request
