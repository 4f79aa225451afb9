defaults: [smollm2-360m, _self_]

path: Qwen/Qwen3-VL-8B-Instruct
