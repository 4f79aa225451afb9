"""Tensors: reading safetensors files, the formats of quantized checkpoints, GGML's types, and our own int4."""
