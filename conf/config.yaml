# Each key is declared in runner/settings/, with the same default. --help shows the comments.
defaults:
  - device: auto
  - model: smollm2-360m
  - speculation: suffix
  - prefill: chunked
  - logging: default
  - cluster: none
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

input:
  path: null # a file, glob, folder or URL of rows, a job's folder, or - for standard input; with neither this nor prompt, the example prompts
  prompt: null # one prompt, whose answer is printed
  sql: null # a DuckDB query that gives the rows, over input, which is the file, and the earlier steps
  format: auto # jsonl, json, csv, tsv, xlsx, parquet, arrow, text, files for a row of each file, or images for each picture and page; auto goes by the file's name, or else by how it starts
  header_line: null # the line of a table's header, from 1; null: the first that names the prompt's columns
  sheet: null # the name of a workbook's sheet; null: the visible one whose header names the prompt's columns
  column: null # the field that holds the prompt
  template: null # the prompt, with fields in braces: "Summarise: {text}"
  template_file: null # a file that holds the template; its text, not its path, decides what a job is
  id_column: null # the field that holds each row's id; null: id, or else the row's number
  system: null # a system turn for rows that have none, with the row's fields in braces
  history: null # the field with a conversation's earlier turns, such as messages; the prompt is then its next turn
  image: null # the field that holds a row's image or images: a path, bytes, or a datasets image
  image_folder: null # where the paths of the rows' images start, and which they may not leave; null: the input's folder
  fetch_images: false # fetch the URLs that rows name, and read image files outside the input's folder
  pdf_dpi: null # the resolution at which a PDF's pages become images; null: the model's
  chat: true # make text a user turn, if the model has a chat template
  template_args: {} # variables for the chat template: +input.template_args.enable_thinking=false
  prompt_name: null # which of an embedding model's own prompts goes before each text, such as query; null: its default
  query_column: null # the field that holds a reranker's query; null: query
  document_column: null # the field that holds a reranker's document, or a list of them; null: document or documents
  encoding: utf-8 # of a text file
  limit: null # do only this many rows from the start
  sample: null # do only this many rows, drawn from all over the input, and the same ones each time
  shard: null # 3/16 does one share of the rows, counted from 0, with the whole file's ids
  chunk_tokens: null # cut each row's longest field at natural breaks, into rows of at most this many tokens
  chunk_overlap: 0 # the most tokens that a chunk repeats of the one before
  overlong: error # for a row that does not fit the context: error, or truncate its longest field
  gold: null # the field with the right answer: results gain correct, and the summary accuracy
  ask: null # a question after each row's prompt and a blank line, with the row's fields in braces

sampling:
  max_tokens: 512 # the most tokens in an answer
  min_tokens: 0 # hold back end tokens and stop strings for this many tokens
  reasoning_tokens: null # the most tokens of thinking, which count towards max_tokens; implies output.parse
  temperature: 0.0 # 0 is greedy
  top_k: 0 # sample among the k likeliest tokens; 0: all
  top_p: 1.0 # sample among the likeliest tokens that hold this share of the probability
  min_p: 0.0 # leave out tokens less likely than this share of the likeliest
  repetition_penalty: 1.0 # divides the logit of each token in the prompt or the answer so far; 1: off
  presence_penalty: 0.0 # subtracted from the logit of each token in the answer so far
  frequency_penalty: 0.0 # likewise, for each time that it occurs
  logit_bias: {} # token ids, each with what to add to its logit: {42:-100,7:2.5}
  seed: 0 # with the row's id and the sample's number, it decides the noise
  n: 1 # samples for each row
  stop: [] # strings that end an answer, and are left out of its text
  stop_token_ids: [] # tokens that end an answer, besides the model's own
  ignore_eos: false # go on past the model's end tokens
  logprobs: false # give each generated token's log-probability
  top_logprobs: 0 # give this many of the likeliest tokens at each position
  prompt_logprobs: false # give each prompt token's log-probability
  json_schema: null # answers follow this JSON schema, given as JSON or as a file's path
  regex: null # answers match this regular expression
  choices: null # answer with one of these texts, and give each one's probability; a list, or a .json or .txt file of them
  choice_floor: 0.0001 # a choice under this share of the best one's probability is not finished, and gets 0; 0 scores all
  stop_on_repeat: null # end an answer once its last so many tokens only repeat a cycle
  retries: 0 # draw an answer again, up to so many times, if it was cut off, repeated itself or failed validation
  retry_temperature: 0.7 # the least temperature of a retry

output:
  dir: null # the job's folder, where the same command resumes; null: a new dated one under outputs/
  overwrite: false # start again, and replace what the folder holds
  reuse: null # a job's folder, which may be this one: keep each result that would be the same, and compute the rest
  format: jsonl # csv or parquet adds a copy beside results.jsonl, npy an array of the embeddings or scores, and chat the conversations, for fine-tuning
  report: false # write report.html: accuracy, speed, lengths, acceptance, and the most and least certain answers
  parse: false # under a JSON schema, results gain parsed, and a copy gets its fields as columns; a model that thinks then does so first, which changes its answers
  extract: null # a regex: its last match in an answer, or that match's group, becomes answer, which gold then judges
  messages: false # results gain messages, the whole conversation with the answer, which input.history can go on from
  columns: null # the columns of the CSV or Parquet copy, in order, which implies parse; null: all

scheduler:
  max_batch_size: null # the most sequences in one step; null: chosen for the device and model, and 32 on a few cores
  overlap: true # cuda: plan the next step while the device works on this one
  plan: true # run rows in the order of what they share, and compute equal requests once

cache:
  block_size: 16 # tokens in a block: 16, 32, 64 or 128
  num_blocks: null # blocks in the pool; null: from the free memory
  block_ratio: 0.75 # the share of the pool that new prompts may fill; the rest is room to grow
  prefix: true # compute a prefix that rows share only once
  dtype: auto # of keys and values: that of the model, or int8 or fp8, which halve them and change answers

runner:
  _target_: paddlewheel.runner.engine.load.load_runner # makes the runner from a backend and the sections above

questions: {} # several named questions about each row: {topic:{ask:"What is it about?",choices:[a,b]}}
steps: {} # several named jobs and queries, in order; each job is this config with its own keys on top

dry_run: false # check the config and every row, print counts and the first prompt, and load no weights

hydra:
  run:
    dir: ${job_folder:${output.dir}}
  sweep:
    dir: ${job_folder:${output.dir}}
    subdir: ${settings_hash:}
  callbacks:
    sweep:
      _target_: paddlewheel.runner.command.sweep.SweepReport # ends a sweep with a table, sweep.csv and sweep.html
  output_subdir: null # the job writes .hydra/ itself, once it knows that the folder is its own
  job:
    name: paddlewheel
  help:
    header: |
      paddlewheel runs a file of prompts through a language model.

        paddlewheel input.path=prompts.jsonl output.dir=out sampling.temperature=0.7
        paddlewheel model=smollm2-1.7b input.path=questions.csv input.column=question
        paddlewheel 'input.prompt="Hello, who are you?"'
        paddlewheel task.yaml        (these keys in a file, which may declare steps)

      The keys that most jobs need:

        input.path=FILE            the rows: JSON Lines, CSV, Parquet or plain text
        input.column=NAME          the field that holds the prompt
        input.template=TEXT        or the prompt, with fields: "Summarise: {text}"
        output.dir=FOLDER          the results; the same command resumes the job there
        model=NAME                 a preset, from the list at the end
        model.path=OWNER/NAME      or any hub name, folder or GGUF file
        sampling.max_tokens=N      the most tokens in an answer
        sampling.temperature=T     0 is greedy
        sampling.n=N               samples for each row
        sampling.json_schema=FILE  answers follow this JSON schema
        sampling.choices=[A,B]     answers are one of these, with their probabilities
        dry_run=true               check the config and the rows, and load no weights
    template: |
      ${hydra.help.header}
      All keys, with the values that this command gives them:
      * changes the answers, so a job is not resumed under another value.
      ~ chooses the kernels, whose rounding may change an answer.
      The others choose the rows, shape the output, or change only the speed.

      ${described_keys:}

      Groups, each chosen as in model=smollm2-135m. An experiment takes a plus: +experiment=tune.

      $APP_CONFIG_GROUPS
      ${hydra.help.footer}
    footer: |-
      -m sweeps over several values, and the tune experiment searches for the fastest:

        paddlewheel -m speculation=none,suffix prefill.chunk_size=128,512 output.dir=sweep
        paddlewheel -m +experiment=tune input.path=prompts.jsonl

      --version prints the version, and --hydra-help lists Hydra's own flags.
