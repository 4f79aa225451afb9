defaults: [smollm2-360m, _self_]

path: openai/gpt-oss-20b # its experts are stored, and run, in MXFP4
