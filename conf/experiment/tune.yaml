# @package _global_
# Searches the speed settings on a sample of the input, and writes the fastest as tuned.yaml. Needs the sweep extra.
# On the command line, one value holds a setting still, and several take the place of those below.
defaults:
  - override /hydra/sweeper: optuna

input:
  sample: 64 # rows in each trial: no fewer than the largest batch

hydra:
  mode: MULTIRUN
  callbacks:
    sweep:
      tune: true
  sweeper:
    direction: maximize
    n_trials: 16 # settings that come up twice run once
    n_jobs: 1 # each trial learns from all those before
    sampler:
      seed: 0 # so that an interrupted search comes back to the trials that it finished
      n_startup_trials: 6 # drawn at random
    params:
      speculation: none,maxgram,suffix
      scheduler.max_batch_size: 8,32,64
      prefill.chunk_size: 128,512,2048
