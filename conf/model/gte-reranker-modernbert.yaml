defaults: [smollm2-360m, _self_]

path: Alibaba-NLP/gte-reranker-modernbert-base # scores a query and a document
