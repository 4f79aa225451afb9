defaults: [smollm2-360m, _self_]

path: HuggingFaceTB/SmolVLM2-2.2B-Instruct
