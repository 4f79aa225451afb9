"""llama.cpp's converter, quantizer and tokenizer, in the peers' Python. Calls come as JSON, and so do their results."""

import contextlib
import ctypes
import json
import logging
import runpy
import sys

import llama_cpp as llama


def convert(converter, folder, target, *options):
    """To float32. A tiny tokenizer is unknown to the converter, so it is told that this one splits as GPT-2's does."""
    sys.path.insert(0, converter)
    main = runpy.run_path(f"{converter}/convert_hf_to_gguf.py")["main"]
    import transformers
    from conversion import base, get_model_class

    transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained  # adds no tokens
    with open(f"{folder}/config.json") as file:  # noqa: PTH123
        kind = get_model_class(json.load(file)["architectures"][0])
    for it in (kind, getattr(kind, "Ministral3Model", kind)):
        it.get_vocab_base_pre, it.set_vocab = lambda *_: "gpt-2", base.TextModel._set_vocab_gpt2
    kind.no_mtp = False  # which an earlier call may have set on a base class
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", target, *options]
    main()


def quantize(source, mix, target):
    settings = llama.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{mix}"), 1
    assert llama.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings)) == 0, target


def tokenize(file, texts, keys=None):
    """With any start token, and with special tokens found in the text. `keys` override the file's."""
    model = llama.Llama(file, vocab_only=True, verbose=False, kv_overrides=keys)
    return [model.tokenize(text.encode(), add_bos=True, special=True) for text in texts]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    llama.llama_backend_init()
    with contextlib.redirect_stdout(sys.stderr):
        results = [globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]
    print(json.dumps(results))
