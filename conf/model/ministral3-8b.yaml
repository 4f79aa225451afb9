defaults: [smollm2-360m, _self_]

path: mistralai/Ministral-3-8B-Instruct-2512 # published in FP8
