defaults: [smollm2-360m, _self_]

path: allenai/OLMo-2-0425-1B-Instruct
