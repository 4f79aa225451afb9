import shutil

import numpy as np
import pytest
from loguru import logger

from paddlewheel.ops import SetupError
from tests.checkpoints import FAMILIES, VOCABULARY, tiny_checkpoint
from tests.models.oracle import new_backend
from tests.runners import make_runner, random_prompt, request, run

pytestmark = pytest.mark.slow

STEPS = 6
PROMPT = random_prompt(21)


def made_by_peft(model, folder, targets=None, prompt=PROMPT, size=0.1, embeddings="auto", **options):
    """Saves a random adapter, and returns peft's greedy tokens with their log-probabilities."""
    import torch
    import transformers

    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(model)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    base = kind.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    linears = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
    ordinary = [name for name in linears if not any(word in name for word in ("router", "kv_b", "lm_head"))]
    if config.model_type == "nemotron_h":  # peft refuses this part of its Mamba layers
        ordinary = [name for name in ordinary if "out_proj" not in name]
    targets = "|".join(ordinary) if targets is None else targets
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, **options)).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(size * torch.randn_like(parameter))
    adapted.save_pretrained(folder, save_embedding_layers=embeddings)
    return answers_of(base, prompt)


def answers_of(base, prompt=PROMPT):
    import torch

    base.generation_config.eos_token_id, base.generation_config.use_cache = None, False
    ids, outputs = torch.tensor([prompt]), {"output_logits": True, "return_dict_in_generate": True}
    made = base.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=STEPS, do_sample=False, **outputs)
    best = torch.cat(made.logits).log_softmax(-1).max(-1)
    return best.indices.tolist(), best.values.numpy()


def check(model, folder, expected, shared, backend=None, prompt=PROMPT, **options):
    asked = request("a", prompt, max_tokens=STEPS, ignore_eos=True, logprobs=True)
    asked.adapter = "mine" if shared else None
    settings = {"adapters": {"mine": str(folder)}} if shared else {"adapter": str(folder)}
    (result,) = run(make_runner(model, backend, dtype="float32", max_length=64, **settings, **options), [asked])
    assert result.token_ids == expected[0]
    np.testing.assert_allclose(result.logprobs, expected[1], atol=2e-3, rtol=0)
    return np.abs(result.logprobs - expected[1]).max()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_on_every_ordinary_projection_gives_pefts_answers(tmp_path, family):
    model = tiny_checkpoint(tmp_path / "model", family, vocab_size=VOCABULARY)  # peft would pick the spare ids too
    # In an MoE model, peft takes any MLP among the targets to mean the experts too.
    check(model, tmp_path / "lora", made_by_peft(model, tmp_path / "lora"), shared=True)


SAVED = ["lm_head", "embed_tokens", "norm"]
VARIANTS = {
    "patterns": ("llama", {}, {"rank_pattern": {"v_proj": 2, "1.mlp.up_proj": 19}, "alpha_pattern": {"[qo]_proj": 9}}),
    "rsLoRA in one layer": (
        "llama",
        {},
        {"targets": ["k_proj", "gate_proj"], "use_rslora": True, "layers_to_transform": 1},
    ),
    "saved modules": ("gemma2", {}, {"modules_to_save": SAVED}),
    "a saved head of a tied pair": ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
    "a saved embedding of a tied pair": ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"]}),
    "a pair that stays tied": (
        "llama",
        {"tie_word_embeddings": True},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "embedding and head": ("gemma2", {"tie_word_embeddings": True}, {"targets": ["embed_tokens", "lm_head"]}),
    "relu": ("t5", {"feed_forward_proj": "relu"}, {}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_option_means_what_it_does_in_peft(tmp_path, variant):
    family, config, options = VARIANTS[variant]
    model = tiny_checkpoint(tmp_path / "model", family, **config)
    expected = made_by_peft(model, tmp_path / "lora", **options)
    check(model, tmp_path / "lora", expected, shared=False)
    check(model, tmp_path / "lora", expected, shared=True)
    check(model, tmp_path / "lora", expected, shared=True, backend=new_backend("portable"))


def test_the_only_adapter_may_replace_the_norms_of_heads(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", "gemma3_text")
    check(model, tmp_path / "lora", made_by_peft(model, tmp_path / "lora", modules_to_save=["norm"]), shared=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("saved", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]], ids=str)
def test_saved_modules_may_be_stored_with_the_embedding_layers(tmp_path, saved, tied):
    model = tiny_checkpoint(tmp_path / "model", tie_word_embeddings=tied, vocab_size=VOCABULARY)
    expected = made_by_peft(model, tmp_path / "lora", modules_to_save=saved, embeddings=True)
    check(model, tmp_path / "lora", expected, shared=False)
    check(model, tmp_path / "lora", expected, shared=True)


@pytest.mark.parametrize(
    ("family", "targets", "depth"),
    [
        ("llama", ["q_proj", "v_proj"], "num_hidden_layers"),
        ("llama", r".*\.up_proj", "num_hidden_layers"),
        ("t5", ["q", "wo"], "num_layers"),
    ],
)
def test_an_adapter_made_on_two_layers_is_refused_on_four(tmp_path, family, targets, depth):
    made_by_peft(tiny_checkpoint(tmp_path / "two", family), tmp_path / "lora", targets)
    with pytest.raises(SetupError, match=r"no tensors for \S+\.2\..*fewer layers"):
        make_runner(tiny_checkpoint(tmp_path / "four", family, **{depth: 4}), adapter=str(tmp_path / "lora"))


def test_another_name_of_the_base_is_only_a_warning(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", vocab_size=VOCABULARY)
    expected, warnings = made_by_peft(model, tmp_path / "lora"), []
    sink = logger.add(warnings.append, level="WARNING")
    try:
        check(shutil.copytree(model, tmp_path / "elsewhere/model"), tmp_path / "lora", expected, shared=False)
        assert not warnings
        check(shutil.copytree(model, tmp_path / "renamed"), tmp_path / "lora", expected, shared=False)
    finally:
        logger.remove(sink)
    assert [f"was trained on {model}" in warning for warning in warnings] == [True]
