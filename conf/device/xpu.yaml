# Paddle's operators on a Kunlunxin XPU.
# auto.yaml describes the other keys.
defaults:
  - auto
  - _self_

kind: xpu # set by the choice
