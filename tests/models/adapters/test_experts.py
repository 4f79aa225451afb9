"""Adapters on routed experts and routers, in each layout that peft has written."""

import json

import pytest
from safetensors.numpy import load_file, save_file

from paddlewheel.ops import SetupError
from tests.adapters import tiny_adapter
from tests.checkpoints import FAMILIES, VOCABULARY, tiny_checkpoint, write_tokenizer
from tests.models.adapters.test_like_peft import answers_of, check, made_by_peft
from tests.models.oracle import new_backend
from tests.runners import make_runner

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
RECIPES = {
    "all-linear": ("glm4_moe", {"targets": "all-linear"}),
    "the usual seven": ("qwen3_moe", {"targets": [f"{part}_proj" for part in ("gate", "up", "down", *"qkvo")]}),
    "Mixtral's names": ("mixtral", {"targets": ["w1", "w2", "w3", "gate"]}),
    "transposed and interleaved": ("gpt_oss", {"targets": [], "target_parameters": [*STACKS, "router.weight"]}),
    "scaled experts": ("gemma4_text", {"targets": r".*router\.proj", "target_parameters": STACKS}),
    "renamed stacks": ("granitemoe", {"targets": [], "target_parameters": [*STACKS, "router.weight"]}),
    "one stack in each layer": (
        "qwen3_5_moe_text",
        {
            "targets": [],
            "target_parameters": ["0.mlp.experts.down_proj", "1.mlp.experts.gate_up_proj"],
            "rank_pattern": {"experts.down_proj": 3},
            "use_rslora": True,
        },
    ),
}


def checkpoint(folder, family):
    if family in FAMILIES:
        return tiny_checkpoint(folder, family, vocab_size=VOCABULARY)
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 48, "vocab_size": VOCABULARY}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(family, num_local_experts=4, initializer_range=0.1, **sizes, **counts)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_adapter_on_stacked_experts_gives_pefts_answers(tmp_path, recipe):
    family, options = RECIPES[recipe]
    model = checkpoint(tmp_path / "model", family)
    expected = made_by_peft(model, tmp_path / "lora", **options)
    assert any(".experts." in name for name in load_file(tmp_path / "lora/adapter_model.safetensors"))
    check(model, tmp_path / "lora", expected, shared=True, moe_subbatch_rows=8)
    check(model, tmp_path / "lora", expected, shared=False, backend=new_backend("portable"))


@pytest.mark.parametrize(
    ("family", "modules"),
    [("glm4_moe", ["gate_proj", "up_proj", "down_proj", "gate"]), ("mixtral", ["w1", "w2", "w3", "gate"])],
)
def test_an_older_adapter_with_a_module_for_each_expert_gives_pefts_answers(tmp_path, family, modules):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    model = checkpoint(tmp_path / "model", family)
    folder = tiny_adapter(tmp_path / "lora", model, targets=rf"\.({'|'.join(modules)})$", target_modules=modules)
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32", attn_implementation="eager")
    peft.PeftModel.from_pretrained(base, folder)
    check(model, folder, answers_of(base), shared=True)


def as_saved_by(version, folder, experts, swapped):
    """Rewrites the pairs of the stacks. A version that swaps them stores each expert's Bᵀ as A, and its Aᵀ as B."""
    tensors = load_file(folder / "adapter_model.safetensors")
    for name in [name for name in tensors if "lora_A" in name and swapped]:
        other = name.replace("lora_A", "lora_B")
        a, b = tensors[name], tensors[other]
        tensors[name] = b.reshape(len(b), -1, experts).T.reshape(-1, len(b)).copy()
        tensors[other] = a.reshape(experts, -1, a.shape[1]).T.reshape(a.shape[1], -1).copy()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text()) | {"peft_version": version}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("family", "inner", "stacks", "version", "swapped"),
    [
        ("granitemoe", 32, STACKS, None, True),  # gate and up together are square
        ("granitemoe", 64, STACKS, None, True),  # down is
        ("granitemoe", 32, STACKS[:1], "0.18.1", True),
        ("granitemoe", 32, STACKS[:1], "0.19.1", False),
        ("gpt_oss", 64, STACKS[1:], "0.18.1", False),
        ("gpt_oss", 64, STACKS[1:], "0.19.0", True),
    ],
)
def test_each_version_of_peft_is_read_in_its_own_layout(tmp_path, family, inner, stacks, version, swapped):
    model = tiny_checkpoint(tmp_path / "model", family, vocab_size=VOCABULARY, intermediate_size=inner)
    expected = made_by_peft(model, tmp_path / "lora", [], target_parameters=stacks)
    as_saved_by(version, tmp_path / "lora", 6, swapped)
    check(model, tmp_path / "lora", expected, shared=False)
    if len(stacks) == 1:
        as_saved_by(None, tmp_path / "lora", 6, swapped=False)
        with pytest.raises(SetupError, match=r"peft_version.*square"):
            make_runner(model, adapter=str(tmp_path / "lora"))


def test_an_adapter_for_another_number_of_experts_is_refused(tmp_path):
    few, many = (tiny_checkpoint(tmp_path / str(count), "glm4_moe", n_routed_experts=count) for count in (8, 12))
    options = {"targets": "down_proj$", "target_modules": ["down_proj"]}
    with pytest.raises(SetupError, match=r"no tensors for \S+experts\.8\.down_proj"):
        make_runner(many, adapter=tiny_adapter(tmp_path / "a", few, **options))
    with pytest.raises(SetupError, match=r"lacks, or cannot adapt: \S+experts\.10\.down_proj"):
        make_runner(few, adapter=tiny_adapter(tmp_path / "b", many, **options))
    made_by_peft(few, tmp_path / "c", [], target_parameters=STACKS)
    with pytest.raises(SetupError, match="of shape"):
        make_runner(many, adapter=str(tmp_path / "c"))
