defaults: [smollm2-360m, _self_]

path: microsoft/phi-4
