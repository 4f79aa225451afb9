"""BERT's tokenizer from vocab.txt, which is all that many older classifiers have."""

import json
from pathlib import Path

from ...ops import SetupError
from ..config import Config
from .tokenizer_files import TokenizerFiles

VOCABULARY, _ADDED = "vocab.txt", "added_tokens.json"
FILES = (VOCABULARY, _ADDED)
_CLASSES = [f"{name}Tokenizer{fast}" for name in ("Bert", "DistilBert") for fast in ("", "Fast")]


def is_used(config: Config, folder: Path) -> bool:
    """Whether transformers would make BERT's own tokenizer. Those for Japanese, say, have a vocab.txt too."""
    named = Config.read(folder / "tokenizer_config.json").get("tokenizer_class") or config.get("tokenizer_class")
    return config.get("model_type") in ("bert", "distilbert") and named in (None, *_CLASSES)


def definition(files: TokenizerFiles) -> bytes:
    """The tokenizer.json that transformers would save."""
    settings, file = files.settings, files.folder / VOCABULARY
    settings.require("do_basic_tokenize", True)
    try:
        ids = {piece: id for id, piece in enumerate(file.read_text("utf-8-sig").removesuffix("\n").split("\n"))}
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{file} cannot be read: {error}. Download it again.") from error
    roles = ("pad", "unk", "cls", "sep", "mask")
    marks = {role: files.special_tokens.get(f"{role}_token", f"[{role.upper()}]") for role in roles}
    if missing := [mark for mark in marks.values() if mark not in ids]:
        raise SetupError(f"{file} lacks {missing[0]}. Download it again.")

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = {id: flags | {"content": it, "normalized": True} for it, id in Config.read(files.folder / _ADDED).items()}
    added |= {ids[mark]: flags | {"content": mark, "special": True} for mark in marks.values()}
    added |= {int(id): flags | token for id, token in settings.section("added_tokens_decoder").items()}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id} | added[id] for id in sorted(added)],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.flag("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.flag("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **{it: [marks[it], ids[marks[it]]] for it in ("sep", "cls")}},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": marks["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }
    return json.dumps(tokenizer).encode()
