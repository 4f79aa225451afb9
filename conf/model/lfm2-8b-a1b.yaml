defaults: [smollm2-360m, _self_]

path: LiquidAI/LFM2-8B-A1B
