defaults: [smollm2-360m, _self_]

path: Qwen/Qwen2.5-VL-3B-Instruct
