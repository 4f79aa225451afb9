"""LoRA: a second, thin product beside a model's own, which each row chooses. Nothing is ever merged.

`files` reads PEFT's format. `loader` attaches the thin matrices to the model's as layers ask for them, and `backend`
runs both. Layers and families know none of this, and a model without adapters meets none of it.
"""
