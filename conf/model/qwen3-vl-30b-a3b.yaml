defaults: [smollm2-360m, _self_]

path: Qwen/Qwen3-VL-30B-A3B-Instruct
