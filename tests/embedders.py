"""Tiny random sentence-transformers checkpoints, written without torch, and texts for them."""

import json
import math
import random

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from tests.checkpoints import END, SPECIAL_TOKENS, START, tiny_checkpoint

WIDTH, LENGTH = 64, 48
PROMPTS = {"query": "the query: ", "document": "an other "}
_CLASSES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_CLASSES |= {"mpnet": "MPNet", "distilbert": "DistilBert", "modernbert": "ModernBert"}
LABELS = ["cat", "Dog", "a fish"]


def texts(count, seed=0):
    """From one token to more than `LENGTH`. Some begin alike."""
    rng = random.Random(seed)
    words = "the an In on THERE river é 水 42".split()  # noqa: SIM905
    stem = "in the inner other river an " * 2
    return ["a"] + [stem * (n % 3 == 0) + " ".join(rng.choices(words, k=rng.randint(1, 18))) for n in range(count - 1)]


def embedder(folder, family="bert", pooling=None, dense=False, normalize=True, transformer=None, model=None):
    """`pooling`, `transformer` and `model` are keys of those three files."""
    _transformer(folder, family)
    pooling = {"word_embedding_dimension": WIDTH} | (pooling or {"pooling_mode_mean_tokens": True})
    _write(folder / "1_Pooling/config.json", pooling)
    if dense:
        tanh = "torch.nn.modules.activation.Tanh"
        _write(folder / "2_Dense/config.json", {"in_features": WIDTH, "out_features": 20, "activation_function": tanh})
        _save(folder / "2_Dense", {"linear.weight": (20, WIDTH), "linear.bias": (20,)})
    _list_modules(folder, ["", "1_Pooling"] + ["2_Dense"] * dense + ["3_Normalize"] * normalize)
    _write(folder / "sentence_bert_config.json", {"max_seq_length": LENGTH} | (transformer or {}))
    _write(folder / "config_sentence_transformers.json", {"prompts": PROMPTS} | (model or {}))
    return folder


def embedding_gemma(folder):
    """With the published one's modules: two linear layers without biases."""
    embedder(folder, "gemma3_text", normalize=False)
    edit(folder / "config.json", use_bidirectional_attention=True, sliding_window=10, architectures=["Gemma3TextModel"])
    for name, inputs, outputs in (("2_Dense", WIDTH, 80), ("3_Dense", 80, 48)):
        keys = {"in_features": inputs, "out_features": outputs, "bias": False}
        _write(folder / name / "config.json", keys | {"activation_function": "torch.nn.modules.linear.Identity"})
        _save(folder / name, {"linear.weight": (outputs, inputs)})
    _list_modules(folder, ["", "1_Pooling", "2_Dense", "3_Dense", "4_Normalize"])
    return folder


def cross_encoder(folder, family="bert", **config):
    return classifier(folder, family, ["LABEL_0"], **config)


def classifier(folder, family="bert", labels=LABELS, **config):
    _transformer(folder, family, len(labels), config)
    edit(folder / "config.json", id2label=dict(enumerate(labels)), **config)
    return folder


def qwen3_reranker(folder, converted=False):
    """A language model with tokens for yes and no, or its conversion to a classifier with one label."""
    tiny_checkpoint(folder)
    tensors = load_file(folder / "model.safetensors") | {f"model.{name}": it for name, it in _head_norms().items()}
    edit(folder / "config.json", model_type="qwen3", head_dim=16, architectures=["Qwen3ForCausalLM"])
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    if converted:
        yes, no = tensors.pop("lm_head.weight")[[tokenizer.token_to_id(it) for it in ("yes", "no")]]
        tensors["score.weight"] = (yes - no)[None]
        edit(folder / "config.json", architectures=["Qwen3ForSequenceClassification"], id2label={"0": "LABEL_0"})
    save_file(tensors, folder / "model.safetensors")
    return folder


def edit(file, **keys):
    _write(file, (json.loads(file.read_text()) if file.exists() else {}) | keys)


def _list_modules(folder, paths):
    entries = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}"}
        for n, path in enumerate(paths)
    ]
    _write(folder / "modules.json", entries)


def _head_norms():
    """What makes Qwen3 of Llama."""
    gains = np.linspace(0.5, 1.5, 16, dtype=np.float32)
    return {f"layers.{n}.self_attn.{letter}_norm.weight": gains for n in range(2) for letter in "qk"}


def _transformer(folder, family, labels=0, config=None):
    tiny_checkpoint(folder, "llama" if family in (*_CLASSES, "qwen3") else family)
    tokenizer, (pad, start, end) = Tokenizer.from_file(str(folder / "tokenizer.json")), SPECIAL_TOKENS
    if family == "mpnet":  # it gives no position to the token with id 1, whatever its config calls the padding
        start = pad
    pair = f"{start} $A {end} $B:1 {end}:1" if family == "bert" else f"{start} $A {end} {end} $B {end}"
    single = f"{start} $A {end}" if family in _CLASSES else f"$A {end}"
    tokenizer.post_processor = TemplateProcessing(
        single, pair, [(it, tokenizer.token_to_id(it)) for it in (start, end)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * (family == "bert")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs, "model_max_length": LENGTH}
    _write(folder / "tokenizer_config.json", settings | {"pad_token": pad, "eos_token": end})
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    if family in _CLASSES:
        own, shapes = _modernbert(labels, config or {}) if family == "modernbert" else _bert(family, labels)
        kind = _CLASSES[family] + ("ForSequenceClassification" if labels else "Model")
        _write(folder / "config.json", {"model_type": family, "architectures": [kind], "vocab_size": 272} | own)
        _save(folder, shapes)
        return
    tensors = load_file(folder / "model.safetensors")
    bare = {name.removeprefix("model."): it for name, it in tensors.items() if not name.startswith("lm_head")}
    if family == "qwen3":
        edit(folder / "config.json", model_type=family, head_dim=16)
        bare |= _head_norms()
    if labels:
        edit(folder / "config.json", architectures=[f"{family.title()}ForSequenceClassification"])
        bare = {f"model.{name}": it for name, it in bare.items()} | {"score.weight": tensors["lm_head.weight"][:labels]}
    save_file(bare, folder / "model.safetensors")


def _bert(family, labels):
    types, inner, square, norm = {"bert": 2, "mpnet": 0, "distilbert": 0}.get(family, 1), 96, (WIDTH, WIDTH), (WIDTH,)
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    stem, pooler = "encoder.layer", {"pooler.dense": square} if family == "bert" or not labels else {}
    names = [f"attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense")]
    names += ["intermediate.dense", "output.dense", "attention.output.LayerNorm", "output.LayerNorm"]
    head = {"classifier.dense": square, "classifier.out_proj": (labels, WIDTH)}
    tables = {"word": 272, "position": 80, "token_type": types}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, WIDTH) for name, rows in tables.items() if rows}
    if family == "bert":
        head = {"classifier": (labels, WIDTH)}
    if family == "mpnet":
        names[:4], names[6] = [f"attention.attn.{letter}" for letter in "qkvo"], "attention.LayerNorm"
        shapes["encoder.relative_attention_bias.weight"] = (32, 4)
    if family == "distilbert":
        sizes, stem, pooler = ("dim", "hidden_dim", "n_layers", "n_heads"), "transformer.layer", {}
        names = [f"attention.{name}_lin" for name in ("q", "k", "v", "out")]
        names += ["ffn.lin1", "ffn.lin2", "sa_layer_norm", "output_layer_norm"]
        head = {"pre_classifier": square, "classifier": (labels, WIDTH)}
    layer = dict(zip(names, [square] * 4 + [(inner, WIDTH), (WIDTH, inner), norm, norm], strict=True))
    modules = {f"{stem}.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    modules |= {"embeddings.LayerNorm": norm} | pooler
    prefix = f"{family.removeprefix('xlm-')}." * bool(labels)
    shapes = {prefix + name: shape for name, shape in shapes.items()}
    for name, shape in ({prefix + name: it for name, it in modules.items()} | (head if labels else {})).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    config = dict(zip(sizes, (WIDTH, inner, 2, 4), strict=True)) | ({"type_vocab_size": types} if types else {})
    return config | {"max_position_embeddings": 80, "pad_token_id": 0}, shapes


def _modernbert(labels, given):
    """With `norm_bias` among the `given` keys, every layer has a bias."""
    inner, square, norm = 96, (WIDTH, WIDTH), (WIDTH,)
    layer = {"attn.Wqkv": (3 * WIDTH, WIDTH), "attn.Wo": square, "attn_norm": norm, "mlp_norm": norm}
    layer |= {"mlp.Wi": (2 * inner, WIDTH), "mlp.Wo": (WIDTH, inner)}
    modules = {f"layers.{n}.{name}": shape for n in range(3) for name, shape in layer.items()}
    del modules["layers.0.attn_norm"]
    prefix, modules = "model." * bool(labels), modules | {"embeddings.norm": norm, "final_norm": norm}
    modules = {prefix + name: shape for name, shape in modules.items()}
    shapes = {f"{prefix}embeddings.tok_embeddings.weight": (272, WIDTH)}
    if labels:
        modules |= {"head.dense": square, "head.norm": norm}
        shapes |= {"classifier.weight": (labels, WIDTH), "classifier.bias": (labels,)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if given.get("norm_bias") else {})
    config = {"hidden_size": WIDTH, "intermediate_size": inner, "num_hidden_layers": 3, "num_attention_heads": 4}
    config |= {"local_attention": 10, "global_attn_every_n_layers": 2, "global_rope_theta": 900, "local_rope_theta": 40}
    tokens = {"pad": 0, "bos": START, "cls": START, "eos": END, "sep": END}
    return config | {f"{name}_token_id": id for name, id in tokens.items()} | {"max_position_embeddings": 80}, shapes


def _save(folder, shapes):
    rng = np.random.default_rng(0)

    def values(name, shape):
        spread = 1.5 / math.sqrt(shape[1]) if len(shape) == 2 else 0.2
        return rng.normal(name.lower().endswith("norm.weight"), spread, shape).astype(np.float32)

    save_file({name: values(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")


def _write(file, value):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(value))
