"""Quantizes a 16-bit GGUF file as llama-quantize does, with no importance matrix: SOURCE FORMAT TARGET."""

import ctypes
import sys

import llama_cpp as llama

if __name__ == "__main__":
    source, format, target = sys.argv[1:]
    llama.llama_backend_init()
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{format.upper()}")
    sys.exit(llama.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings)))
