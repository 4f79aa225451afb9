"""What a config's `architectures` and `model_type` say about a model that shares a family's layers."""

import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops import SetupError
from tests.checkpoints import tiny_checkpoint
from tests.embedders import edit
from tests.heads import with_head
from tests.runner.speculation.test_heads import first_odds, proposals  # noqa: F401


@pytest.mark.parametrize(
    ("family", "name", "cure"),
    [
        ("llama", "LlamaForCausalLMEagle3", "speculation.models"),
        ("llama", "DFlashDraftModel", "drafts for another model"),
        ("llama", "LlamaForTokenClassification", "generates text"),
        ("mistral", "MistralModel", "sentence-transformers"),
        ("t5", "T5EncoderModel", "no head"),
    ],
)
def test_a_model_that_cannot_generate_text_is_refused_without_its_weights(tmp_path, family, name, cure):
    (tiny_checkpoint(tmp_path, family, architectures=[name]) / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=f"architectures = .*{name}.*{cure}"):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize(("family", "name"), [("llama", "LLaMAForCausalLM"), ("t5", "T5WithLMHeadModel")])
def test_older_names_of_models_that_generate_text_are_accepted(tmp_path, family, name):
    assert Checkpoint.open(tiny_checkpoint(tmp_path, family, architectures=[name])).config["model_type"] == family


def test_a_head_that_has_the_model_type_of_phi_4_drafts_as_llamas_does(tmp_path, proposals):  # noqa: F811
    target, models = with_head(tmp_path, "original")
    expected = first_odds(proposals, target, models).tolist()
    edit(tmp_path / "head/config.json", model_type="phi3")
    assert expected and first_odds(proposals, target, models).tolist() == expected
