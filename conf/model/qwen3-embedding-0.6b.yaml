defaults: [smollm2-360m, _self_]

path: Qwen/Qwen3-Embedding-0.6B # embeds; queries take input.prompt_name=query
