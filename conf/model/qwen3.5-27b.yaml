defaults: [smollm2-360m, _self_]

path: Qwen/Qwen3.5-27B # thinks first, unless input.template_args sets enable_thinking to false
