# @package _global_
# Entropy against temperature, with the answers side by side.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sampling.temperature: 0.3,0.7,1.0,1.3
      logging.entropy: true
      input.sample: 32
