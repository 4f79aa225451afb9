# Paddle's operators on an Intel Gaudi, padded to the buckets.
# auto.yaml describes the other keys.
defaults:
  - auto
  - _self_

kind: hpu # set by the choice
