# The other presets take every key but the path from this one.
path: HuggingFaceTB/SmolLM2-360M-Instruct # a hub name, a folder in Hugging Face's format, a GGUF file, or owner/name:Q4_K_M
revision: null # a branch, tag or commit on the hub; null: the one pinned for this path, or else main
dtype: auto # of the weights and the cache: bfloat16, float32, or auto (bfloat16)
quantization: null # int8, int4, or on CUDA fp8: quantizes float matrices as they load; a quantized checkpoint needs none
max_length: null # the most tokens in a prompt and its answer together; null: the model's own context (with LongRoPE, the original one)
moe_subbatch_rows: 1024 # tokens that an expert layer takes at a time: bounds its workspace, changes no result
adapter: null # a LoRA adapter for every row: a PEFT folder or a hub name
adapters: {} # or several, as {name:path}: each row's adapter field names one, or none
tokenizer: null # a folder or hub name with another tokenizer and chat template; null: the model's own
image_tokens: null # the most tokens for one image; null: the model's own
dimensions: null # keep so many of an embedding's dimensions, and normalise again; null: all
reranker: null # qwen3: score pairs as Qwen3-Reranker does, where its files do not say so
thinks: null # whether a model whose template has no switch thinks before it answers; null: as its template tells, or for LFM2.5 its name
