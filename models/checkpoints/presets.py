"""The presets of conf/model, and what is known about their checkpoints, which is looked up by hub name."""

import re
from pathlib import Path
from typing import Any, NamedTuple

_FOLDER = Path(__file__).parents[2] / "conf" / "model"

PINNED_REVISIONS = {  # the commits that were checked against transformers
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "a10cc1512eabd3dde888204e902eca88bddb4951",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "31b70e2e869a7173562077fd711b654946d38674",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "0da7a48b0276d500ce5922fd2b33944091fc6c09",
    "HuggingFaceTB/SmolLM3-3B": "fcdab600285a1a9288ed2b08a38e2499bb9cca79",
    "allenai/OLMo-2-0425-1B-Instruct": "48d788eca847d4d7548f375ad03d3c9312f6139e",
    "google/flan-t5-small": "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab",
    "google/flan-t5-base": "7bcac572ce56db69c1ea7c8af255c5d7c9672fc2",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    "ibm-granite/granite-docling-258M": "cfc93c2fafd4b19bc7ea2f4206d4579d0ab9de6a",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    "intfloat/e5-small-v2": "ffb93f3bd4047442299a41ebb6fa998a38507c52",
    "sentence-transformers/all-mpnet-base-v2": "e8c3b32edf5434bc2275fc9bab85f82640a19130",
    "ibm-granite/granite-embedding-small-english-r2": "2ab6fa8ea2d674564defd37171ae19079b864b33",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "714eb0fa89d2f80546fda750413ed43d93601a13",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "233902d25c440f23af6f7d6e94d2946bac0bee0a",
}

DRAFT_MODELS = {  # smaller models of the same family, largest first
    "HuggingFaceTB/SmolLM2-360M-Instruct": ["HuggingFaceTB/SmolLM2-135M-Instruct"],
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": [
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
    "google/flan-t5-base": ["google/flan-t5-small"],
    "Qwen/Qwen3-1.7B": ["Qwen/Qwen3-0.6B"],
    "Qwen/Qwen3-8B": ["Qwen/Qwen3-1.7B", "Qwen/Qwen3-0.6B"],
    "Qwen/Qwen3-30B-A3B": ["Qwen/Qwen3-0.6B"],
    "baidu/ERNIE-4.5-21B-A3B-PT": ["baidu/ERNIE-4.5-0.3B-PT"],
    **{f"google/gemma-3-{size}-it": ["google/gemma-3-1b-it"] for size in ("4b", "12b", "27b")},
    **{f"google/gemma-4-{size}-it": ["google/gemma-4-E2B-it"] for size in ("26B-A4B", "31B")},
    **{f"Qwen/Qwen{size}": ["Qwen/Qwen3.5-0.8B"] for size in ("3.5-4B", "3.5-9B", "3.5-27B", "3.5-35B-A3B")},
    **{f"Qwen/Qwen{size}": ["Qwen/Qwen3.5-0.8B"] for size in ("3.6-27B", "3.6-35B-A3B")},
}


class CardPrompts(NamedTuple):
    """An embedding model's prompts that only its model card states."""

    texts: dict[str, str]
    default: str | None = None


_SIZES = ("small", "base", "large")
# E5 was trained with a prefix on every text, and takes "query: " for all but the passages of a search.
_E5 = CardPrompts({"query": "query: ", "passage": "passage: "}, default="query")
_BGE = CardPrompts({"query": "Represent this sentence for searching relevant passages: "})
_CARD_PROMPTS = {  # in lower case, as the hub ignores case
    **{f"intfloat/e5-{size}{version}": _E5 for size in _SIZES for version in ("", "-v2", "-unsupervised")},
    **{f"intfloat/multilingual-e5-{size}": _E5 for size in _SIZES},
    **{f"baai/bge-{size}-en{version}": _BGE for size in _SIZES for version in ("", "-v1.5")},
}
# Qwen3-Reranker as a classifier with one label. Its files do not tell that it needs a prompt.
_CONVERTED_RERANKERS = {f"tomaarsen/qwen3-reranker-{size}-seq-cls" for size in ("0.6b", "4b", "8b")}
_LIQUID_THINKERS = re.compile(r"LFM2\.5-([^/]*Thinking|8B-A1B)", re.IGNORECASE)


def preset(name: str) -> dict[str, Any] | None:
    """The `model` section that `model=NAME` composes, if there is such a preset."""
    if name not in (file.stem for file in _FOLDER.glob("*.yaml")):
        return None
    import yaml

    own = yaml.safe_load((_FOLDER / f"{name}.yaml").read_text("utf-8"))
    section: dict[str, Any] = {}
    for default in own.pop("defaults", ()):
        section |= preset(default) or {}
    return section | own


def is_converted_qwen3_reranker(path: str) -> bool:
    return path.lower() in _CONVERTED_RERANKERS


def thinks_by_name(path: str, model_type: object) -> bool | None:
    """Liquid's thinking and plain models share their configs and templates. For any other, the template tells: None."""
    return bool(_LIQUID_THINKERS.search(path)) if model_type in ("lfm2", "lfm2_moe") else None


def card_prompts(path: str) -> CardPrompts:
    return _CARD_PROMPTS.get(path.lower(), CardPrompts({}))
