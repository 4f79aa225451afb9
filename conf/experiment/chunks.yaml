# @package _global_
# Speed and memory against the size of a prefill chunk.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      prefill.chunk_size: 32,128,512,2048
      input.sample: 64
