defaults: [smollm2-360m, _self_]

path: google/flan-t5-small # an encoder-decoder
