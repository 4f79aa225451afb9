"""Tiny draft models that mostly agree with a tiny target, so that drafts are both accepted and rejected."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file


def sibling(target, folder, noise=0.05, **config):
    """The target with noise in its weights. `config` overrides its config.json, and may shrink `vocab_size`."""
    shutil.copytree(target, folder)
    config = json.loads((folder / "config.json").read_text()) | config
    random, weights = np.random.default_rng(1), load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        weight = weight[: config["vocab_size"]] if "embed" in name or "lm_head" in name else weight
        weights[name] = weight * (1 + noise * random.standard_normal(weight.shape, np.float32))
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
