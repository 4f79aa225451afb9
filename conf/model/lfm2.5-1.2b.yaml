defaults: [smollm2-360m, _self_]

path: LiquidAI/LFM2.5-1.2B-Instruct
