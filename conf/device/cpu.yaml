# Native kernels on the processor. Exact.
# auto.yaml describes the other keys.
defaults:
  - auto
  - _self_

kind: cpu # set by the choice
