defaults: [smollm2-360m, _self_]

path: Qwen/Qwen3.5-0.8B
