# A runner in each of several Ray actors. Needs the ray extra.
# none.yaml describes the other keys.
defaults:
  - none
  - _self_

kind: ray # set by the choice
