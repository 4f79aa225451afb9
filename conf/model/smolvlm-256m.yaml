defaults: [smollm2-360m, _self_]

path: HuggingFaceTB/SmolVLM-256M-Instruct # describes images, and answers questions about them
