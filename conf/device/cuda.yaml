# Triton kernels on an NVIDIA GPU. Exact.
# auto.yaml describes the other keys.
defaults:
  - auto
  - _self_

kind: cuda # set by the choice
