"""What a checkpoint does around its transformer: prompts, a length limit, pooling and a head.

They come from sentence-transformers' files, or for a sequence classifier from config.json.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...ops import SetupError
from ..config import Config
from ..decoder import Decoder
from .bert import Bert
from .head import Dense, Head, InOwnFile, LayerNorm, LogitScore, Mode, Module, Normalize
from .modernbert import ModernBert

MODULES, _MODEL = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]  # use the first found
PIPELINE_FILES = (MODULES, *_TRANSFORMER, _MODEL)

# Each pooling mode's name → ours, and the flag that older files have instead. Flagged modes are joined in this order.
_MODES: dict[str, tuple[Mode, str]] = {
    "cls": ("first", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("root_mean", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
_OWN_FILES = {
    **dict.fromkeys(("Pooling", "LogitScore"), ("config.json",)),
    **dict.fromkeys(("Dense", "LayerNorm"), ("config.json", "model.safetensors")),
}
_MULTI_LABEL = "multi_label_classification"
_ORDER = "Transformer, then Pooling, then any of Dense, LayerNorm and Normalize; or Transformer and LogitScore"


@dataclass(frozen=True)
class Pipeline:
    """The steps around the transformer, as the checkpoint's files give them."""

    field: Literal["embedding", "score", "choice_probs"]  # the key under which a result holds the output
    head: Head
    width: int  # of the output
    length: int  # tokens to which a text is truncated
    prompts: dict[str, str]  # prefixes of a text, by name
    default_prompt: str | None = None  # one of those names
    lower_case: bool = False
    skips_prompt: bool = False  # pooling leaves out the prefix's tokens
    sigmoid: bool = False  # is applied to a score, or to each label's logit in place of their softmax
    labels: tuple[str, ...] = ()  # a classifier's
    padding: int | None = None  # a decoder that classifies reads the last token that is not this one
    templated: bool = False  # a pair goes through a chat template, as the turns query and document
    template: str | None = None  # that template, if it is not the tokenizer's
    shortened: bool = False  # by `model.dimensions`, so the output is normalized again

    @property
    def makes(self) -> str:
        """What messages call the outputs."""
        return "labels" if self.labels else f"{self.field}s"


def module_files(folder: Path) -> list[str]:
    """The files that the modules need, in folders of their own."""
    return [f"{path}/{file}" for kind, path in _modules(folder) for file in _OWN_FILES.get(kind, ())]


def labels_of(config: Config) -> tuple[str, ...]:
    """A sequence classifier's labels, in the order of its logits. Any other checkpoint has none."""
    if "ForSequenceClassification" not in str(config.get("architectures")):
        return ()
    if not (named := config.section("id2label")):
        return tuple(f"LABEL_{id}" for id in range(config.integer("num_labels", 2)))
    labels = tuple(str(named[str(id)]) for id in range(len(named)) if str(id) in named)
    if len(set(labels)) < len(named):
        config.refuse("id2label", "It must give each number from 0 on a name of its own.")
    return labels


def read_pipeline(folder: Path, config: Config, body: Bert | ModernBert | Decoder) -> Pipeline:
    modules, model = _modules(folder), Config.read(folder / _MODEL)
    transformer = next(filter(None, (Config.read(folder / name) for name in _TRANSFORMER)), Config({}, ""))
    kind = model.choice("model_type", ["SentenceTransformer", "CrossEncoder"], "SentenceTransformer")
    _check_transformer(transformer)
    kinds = [kind for kind, _ in modules]
    labels = labels_of(config) if len(modules) < 2 else ()
    second = Config.read(folder / modules[1][1] / "config.json") if len(modules) > 1 else Config({}, "")
    if labels:
        head = _classifier(config, body, len(labels))
    elif kinds[:2] == ["Transformer", "Pooling"]:
        head = _pooled(folder, second, modules[2:], body.width, kind == "CrossEncoder")
    elif kinds == ["Transformer", "LogitScore"] and isinstance(body, Decoder):
        keys = ["true_token_id"] + ["false_token_id"] * (second.get("false_token_id") is not None)
        head, kind = logit_score(body, [second.integer(key, least=0) for key in keys]), "CrossEncoder"
    else:
        raise SetupError(f"{folder / MODULES} lists {', '.join(kinds) or 'no module'}. Use a checkpoint with {_ORDER}.")
    width = head.modules[-1].outputs if head.modules else body.width * len(head.modes)
    classifies, scores = len(labels) > 1, len(labels) == 1 or (kind == "CrossEncoder" and not labels)
    if scores and width != 1:
        raise SetupError(f"{folder / MODULES} gives a pair {width} scores. Use a cross-encoder that gives one.")
    if classifies:
        config.require("problem_type", "single_label_classification", _MULTI_LABEL)
    prompts = {name: str(text or "") for name, text in model.section("prompts").items()}
    return Pipeline(
        "choice_probs" if classifies else "score" if scores else "embedding",
        head,
        width if labels else min(width, model.integer("truncate_dim", width)),
        length_limit(folder, transformer, body.max_length),
        prompts,
        model.choice("default_prompt_name", list(prompts)) if model.get("default_prompt_name") else None,
        lower_case=transformer.flag("do_lower_case"),
        skips_prompt=not scores and not second.flag("include_prompt", True),
        sigmoid=_has_sigmoid(config, model) if scores else classifies and config.get("problem_type") == _MULTI_LABEL,
        labels=labels if classifies else (),
        padding=_padding(config) if labels and isinstance(body, Decoder) else None,
        templated=_has_template(transformer, scores),
    )


def logit_score(decoder: Decoder, tokens: Sequence[int]) -> Head:
    """The head that scores by the first token's logit, less the second one's."""
    if max(tokens) >= decoder.vocab_size:
        raise SetupError(f"The token {max(tokens)} gives the score, but the model has {decoder.vocab_size} tokens.")
    sizes = decoder.vocab_size, decoder.width
    return Head(("last",), (LogitScore(tuple(tokens), *sizes, decoder.tied, decoder.logit_scale, decoder.logit_cap),))


def _classifier(config: Config, body: Bert | ModernBert | Decoder, labels: int) -> Head:
    if isinstance(body, Decoder):
        return Head(("last",), (Dense("score", body.width, labels, bias=False),))
    return body.classifier(config, labels)


def _padding(config: Config) -> int | None:
    return next(iter((config.section("text_config") or config).integers("pad_token_id")), None)


def _pooled(folder: Path, pooling: Config, later: list[tuple[str, str]], width: int, scores: bool) -> Head:
    """The head of a Pooling module and those that follow it."""
    modes, modules = _modes(pooling), list[Module]()
    for kind, path in later:
        inputs = modules[-1].outputs if modules else width * len(modes)
        modules.append(_head_module(folder, kind, path, inputs, scores and len(modules) + 1 == len(later)))
    return Head(modes, tuple(modules))


def _modules(folder: Path) -> list[tuple[str, str]]:
    """The class and the folder of each module in modules.json."""
    file = folder / MODULES
    try:
        entries = json.loads(file.read_bytes()) if file.exists() else []
        modules = [(re.sub(r"^sentence_transformers\.(\w+\.)*", "", it["type"]), str(it["path"])) for it in entries]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{file} is no list of modules ({error!r}). Repair it, or download it again.") from error
    for kind, path in modules:
        if kind not in ("Transformer", "Normalize", *_OWN_FILES):
            raise SetupError(f"{file} has the module {kind}, which is not supported. Use a checkpoint with {_ORDER}.")
        if not re.fullmatch(r"\.?" if kind == "Transformer" else r"\w[\w.-]*", path):
            raise SetupError(f"{file} has its {kind} at {path!r}. Save the model again with sentence-transformers.")
    return modules


def _check_transformer(transformer: Config) -> None:
    transformer.require("transformer_task", "feature-extraction", "sequence-classification", "text-generation")
    options = ("processing_kwargs", "model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args")
    for key in (*options, "processor_kwargs", "query_length", "document_length", "query_expansion"):
        if transformer.get(key):
            transformer.refuse(key, "Use a checkpoint without it.")


def _has_template(transformer: Config, scores: bool) -> bool:
    if "message" not in (modalities := transformer.section("modality_config")):
        return False
    if not scores:
        transformer.refuse("modality_config", "Use a checkpoint that takes plain text, without a chat template.")
    modalities.section("message").require("format", "flat")
    return True


def length_limit(folder: Path, transformer: Config, positions: int) -> int:
    tokenizer = Config.read(folder / "tokenizer_config.json")
    tokenizer.require("truncation_side", "right")
    return min(transformer.integer("max_seq_length", int(tokenizer.number("model_max_length", positions))), positions)


def _modes(pooling: Config) -> tuple[Mode, ...]:
    if not pooling:
        raise SetupError(f"{pooling.origin} is missing or empty. Download the checkpoint again.")
    if (given := pooling.get("pooling_mode")) is None:
        return tuple(mode for mode, flag in _MODES.values() if pooling.flag(f"pooling_mode_{flag}")) or ("mean",)
    names = list(map(str, given if isinstance(given, list) else [given]))
    if not names or not _MODES.keys() >= set(names):
        pooling.refuse("pooling_mode", f"Use a checkpoint with some of: {', '.join(_MODES)}.")
    return tuple(_MODES[name][0] for name in names)


def _head_module(folder: Path, kind: str, path: str, width: int, gives_score: bool) -> Module:
    if kind not in ("Dense", "LayerNorm", "Normalize"):
        raise SetupError(f"{folder / MODULES} has {kind} after its Pooling. Use a checkpoint with {_ORDER}.")
    module, file = Config.read(folder / path / "config.json"), folder / path / "model.safetensors"
    module.require("module_input_name", "sentence_embedding")
    module.require("module_output_name", "sentence_embedding", *["scores"] * gives_score)
    if kind == "Normalize":
        return Normalize(width)
    module.require("use_residual", False)
    if not file.is_file():
        raise SetupError(f"{file} is missing, and pickled weights are never read. Save the model again as safetensors.")
    if kind == "LayerNorm":
        return InOwnFile(LayerNorm("norm", width, 1e-5), file)
    if (inputs := module.integer("in_features")) != width:
        raise SetupError(f"{file} takes vectors of {inputs}, but gets {width}. Download it again.")
    activation = _activation(module, "activation_function", "Tanh", "GELU", "ReLU", "SiLU")
    return InOwnFile(
        Dense("linear", inputs, module.integer("out_features"), activation, module.flag("bias", True)), file
    )


def _has_sigmoid(config: Config, model: Config) -> bool:
    """Three generations of files name a score's activation, and the newest that is present decides."""
    for file in (model, config.section("sentence_transformers")):
        if file.get("activation_fn"):
            return bool(_activation(file, "activation_fn", "Sigmoid"))
    return bool(_activation(config, "sbert_ce_default_activation_function", "Sigmoid"))


def _activation(file: Config, key: str, *supported: str) -> str | None:
    """The class of torch.nn that the key names, in lower case, or None for Identity. The first is the default."""
    name = re.sub(r"^torch\.nn\.(\w+\.)*", "", str(file.get(key) or supported[0]))
    if name not in (*supported, "Identity"):
        file.refuse(key, f"Use a checkpoint with torch.nn's {', '.join(supported)} or Identity.")
    return None if name == "Identity" else name.lower()
