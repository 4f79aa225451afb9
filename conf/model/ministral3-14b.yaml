defaults: [smollm2-360m, _self_]

path: mistralai/Ministral-3-14B-Instruct-2512 # published in FP8
