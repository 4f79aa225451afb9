# @package _global_
# Each speculation method, alone and in a batch. draft and cascade need a model with a smaller sibling.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      speculation: none,maxgram,suffix,draft,cascade
      scheduler.max_batch_size: 1,16
      input.sample: 16
