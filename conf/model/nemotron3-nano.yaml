defaults: [smollm2-360m, _self_]

path: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 # thinks first, unless input.template_args sets enable_thinking to false
