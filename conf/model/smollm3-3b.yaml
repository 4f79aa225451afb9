defaults: [smollm2-360m, _self_]

path: HuggingFaceTB/SmolLM3-3B # thinks first, unless input.template_args sets enable_thinking to false
