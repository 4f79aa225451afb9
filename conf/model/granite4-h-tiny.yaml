defaults: [smollm2-360m, _self_]

path: ibm-granite/granite-4.0-h-tiny
