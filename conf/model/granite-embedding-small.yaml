defaults: [smollm2-360m, _self_]

path: ibm-granite/granite-embedding-small-english-r2 # embeds English, up to 8,192 tokens
