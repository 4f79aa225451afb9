defaults: [smollm2-360m, _self_]

path: distilbert/distilbert-base-uncased-finetuned-sst-2-english # classifies sentiment
