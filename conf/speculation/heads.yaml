# The model's own MTP layer, or an EAGLE-3 head, drafts from its hidden states.
# none.yaml describes the other keys.
defaults:
  - none
  - _self_

method: heads  # set by the choice
