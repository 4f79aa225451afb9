defaults: [smollm2-360m, _self_]

path: Qwen/Qwen3-Reranker-0.6B # scores a query and a document
reranker: qwen3
