defaults: [smollm2-360m, _self_]

path: allenai/Olmo-3-7B-Instruct
