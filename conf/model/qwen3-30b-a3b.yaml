defaults: [smollm2-360m, _self_]

path: Qwen/Qwen3-30B-A3B # 128 experts, 8 for each token
