defaults: [smollm2-360m, _self_]

path: ibm-granite/granite-docling-258M # reads the pages of documents
