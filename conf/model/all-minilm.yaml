defaults: [smollm2-360m, _self_]

path: sentence-transformers/all-MiniLM-L6-v2 # embeds English
