defaults: [smollm2-360m, _self_]

path: google/gemma-4-31B-it
