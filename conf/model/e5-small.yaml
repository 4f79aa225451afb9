defaults: [smollm2-360m, _self_]

path: intfloat/e5-small-v2 # embeds texts that begin with "query: " or "passage: "
