# Copies what followed the longest earlier match in the row's own prompt and output.
# none.yaml describes the other keys.
defaults:
  - none
  - _self_

method: maxgram  # set by the choice
