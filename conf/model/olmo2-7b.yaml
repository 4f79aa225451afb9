defaults: [smollm2-360m, _self_]

path: allenai/OLMo-2-1124-7B-Instruct
