# Draft models review the drafts of smaller ones, down to Max-Gram.
# none.yaml describes the other keys.
defaults:
  - none
  - _self_

method: cascade  # set by the choice
