defaults: [smollm2-360m, _self_]

path: google/embeddinggemma-300m # embeds; takes input.prompt_name=query or document
