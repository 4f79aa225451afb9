defaults: [smollm2-360m, _self_]

path: baidu/ERNIE-4.5-0.3B-PT # the dense ERNIE 4.5
