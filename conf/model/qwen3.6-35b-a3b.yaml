defaults: [smollm2-360m, _self_]

path: Qwen/Qwen3.6-35B-A3B # thinks first, unless input.template_args sets enable_thinking to false
