defaults: [smollm2-360m, _self_]

path: mistralai/Mixtral-8x7B-Instruct-v0.1
