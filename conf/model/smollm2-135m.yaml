defaults: [smollm2-360m, _self_]

path: HuggingFaceTB/SmolLM2-135M-Instruct # the smallest SmolLM2
