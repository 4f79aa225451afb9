# A smaller model drafts token by token.
# none.yaml describes the other keys.
defaults:
  - none
  - _self_

method: draft  # set by the choice
