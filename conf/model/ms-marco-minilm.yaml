defaults: [smollm2-360m, _self_]

path: cross-encoder/ms-marco-MiniLM-L6-v2 # scores a query and a document
