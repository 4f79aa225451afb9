defaults: [smollm2-360m, _self_]

path: microsoft/Phi-4-mini-instruct # a model.max_length above 4096, as null is, takes its long-context rotation
