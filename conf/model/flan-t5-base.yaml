defaults: [smollm2-360m, _self_]

path: google/flan-t5-base # an encoder-decoder
