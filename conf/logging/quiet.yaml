defaults:
  - default
  - _self_

level: WARNING # only warnings and errors
progress: false # and no progress bar
