# Paddle's operators on any Paddle place.
# auto.yaml describes the other keys.
defaults:
  - auto
  - _self_

kind: portable # set by the choice
place: cpu # the Paddle place, such as cpu or gpu:0
