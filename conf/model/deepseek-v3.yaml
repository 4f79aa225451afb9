defaults: [smollm2-360m, _self_]

path: deepseek-ai/DeepSeek-V3-0324 # stored, and run, in FP8: about 700 GB
