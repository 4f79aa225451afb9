# Like maxgram, but also draws on everything that the job has generated.
# none.yaml describes the other keys.
defaults:
  - none
  - _self_

method: suffix  # set by the choice
