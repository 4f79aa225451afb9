defaults: [smollm2-360m, _self_]

path: Qwen/Qwen3-Next-80B-A3B-Instruct
