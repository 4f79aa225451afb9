defaults: [smollm2-360m, _self_]

path: HuggingFaceTB/SmolLM2-1.7B-Instruct # the largest SmolLM2
