defaults: [smollm2-360m, _self_]

path: Qwen/Qwen3-VL-2B-Instruct
