defaults: [smollm2-360m, _self_]

path: baidu/ERNIE-4.5-21B-A3B-PT # 64 experts, 6 for each token, and 2 shared ones
