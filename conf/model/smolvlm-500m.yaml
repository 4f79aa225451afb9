defaults: [smollm2-360m, _self_]

path: HuggingFaceTB/SmolVLM-500M-Instruct
