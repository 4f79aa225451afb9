defaults: [smollm2-360m, _self_]

path: zai-org/GLM-4.7-Flash # thinks first, unless input.template_args sets enable_thinking to false
