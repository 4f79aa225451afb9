"""Turns a checkpoint into a `Model` on a backend. Imports go down this list.

draft_heads/     EAGLE-3 and MTP heads for speculative decoding
load.py          loads a checkpoint's weights, with any adapters
adapters/        LoRA adapters in PEFT's format
checkpoints/     finds and opens a checkpoint, in Hugging Face's format or GGUF, and makes its fingerprint
embedders/       embedding models and cross-encoders
families/        for each `model_type`, a function from config.json to a description of the model
decoder.py, encoder_decoder.py    those descriptions, and their forward passes
vision/          cuts images into tiles, and encodes them for a decoder
layers/          attention, MLPs, MoE, LoRA, and the `Loader` through which they get their weights
tensors/         safetensors files and quantized formats
config.py, model.py, special_tokens.py
"""
