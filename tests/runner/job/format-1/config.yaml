device:
  _target_: paddlewheel.ops.devices.open_device
  _convert_: all
  kind: auto
  threads: null
  isa: auto
  place: null
  memory_gib: null
  pad: null
  buckets:
    tokens:
    - 8
    - 32
    - 128
    - 256
    - 512
    - 1024
    - 2048
    sequences:
    - 8
    - 32
    - 64
    - 128
    blocks:
    - 8
    - 32
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  revision: null
  dtype: auto
  quantization: null
  max_length: null
  moe_subbatch_rows: 1024
speculation:
  _target_: paddlewheel.runner.speculation.SpeculationSettings
  _convert_: all
  method: suffix
  adaptive: true
  tokens: null
  models: null
  dtype: auto
  quantization: int8
  k_matrix: null
  leniency: 1.0
prefill:
  chunked: true
  chunk_size: 512
logging:
  level: INFO
  progress: true
  entropy: false
  entropy_of: sampling
  profile: false
cluster:
  kind: none
  workers: null
  address: null
input:
  path: null
  prompt: null
  format: auto
  header_line: null
  column: null
  template: null
  id_column: null
  system: null
  chat: true
  template_args: {}
  encoding: utf-8
  limit: null
  sample: null
  overlong: error
sampling:
  max_tokens: 512
  min_tokens: 0
  temperature: 0.0
  top_k: 0
  top_p: 1.0
  min_p: 0.0
  repetition_penalty: 1.0
  presence_penalty: 0.0
  frequency_penalty: 0.0
  seed: 0
  'n': 1
  stop: []
  stop_token_ids: []
  ignore_eos: false
  logprobs: false
  top_logprobs: 0
  prompt_logprobs: false
  json_schema: null
  regex: null
  choices: null
output:
  dir: null
  overwrite: false
  format: jsonl
  report: false
scheduler:
  max_batch_size: 32
cache:
  block_size: 16
  num_blocks: null
  block_ratio: 0.75
  prefix: true
runner:
  _target_: paddlewheel.runner.engine.load.load_runner
dry_run: false
