defaults: [smollm2-360m, _self_]

path: sentence-transformers/all-mpnet-base-v2 # embeds English
