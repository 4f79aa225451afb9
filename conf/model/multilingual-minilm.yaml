defaults: [smollm2-360m, _self_]

path: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2 # embeds 50 languages
