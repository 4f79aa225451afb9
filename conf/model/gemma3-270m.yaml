defaults: [smollm2-360m, _self_]

path: google/gemma-3-270m-it # gated: accept its terms on the hub, then run `hf auth login`
