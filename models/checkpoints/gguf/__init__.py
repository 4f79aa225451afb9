"""GGUF, llama.cpp's format, shown as the Hugging Face checkpoint that it was converted from.

source.py          the `Source`, which puts the others together
files.py           finds a model's files, on disk or on the hub
header.py          reads a file's metadata, and where its tensors lie
architectures.py   metadata → config.json
layout.py          GGUF's tensors → transformers' tensors, with the converter's changes undone
weights.py         reads those, as `Weights`
tokenizer.py       metadata → tokenizer.json, the chat template and the end tokens
"""
