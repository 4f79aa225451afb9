defaults: [smollm2-360m, _self_]

path: ibm-granite/granite-3.1-1b-a400m-instruct # 32 experts, 8 for each token
