"""A GGUF model and `model.tokenizer` together with the other features."""

import json
import shutil

import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops import SetupError
from paddlewheel.runner.api.keywords import Keywords
from paddlewheel.runner.speculation import SpeculationSettings
from paddlewheel.vllm import LLM
from tests.adapters import tiny_adapter
from tests.checkpoints import START, tiny_checkpoint
from tests.jobs import Jobs, prompts
from tests.models.gguf.test_files import MIXED, published, source  # noqa: F401
from tests.models.gguf.tools import tiny_gguf
from tests.models.test_hub import COMMIT, NAME, downloaded, hub  # noqa: F401
from tests.ops.parallel.test_same_bits import result_hash
from tests.runner.job.conftest import quick  # noqa: F401
from tests.runner.verify.conftest import verify  # noqa: F401


@pytest.fixture
def jobs(tmp_path):
    """Its `model` is a GGUF file, and `original` the folder that this was made of."""
    jobs = Jobs(tmp_path)
    jobs.original, jobs.model = jobs.model, tiny_gguf(tmp_path / "tiny.gguf", jobs.model, MIXED)
    return jobs


@pytest.fixture
def template(tmp_path):
    """A folder for `model.tokenizer` that has nothing but a chat template."""
    (folder := tmp_path / "template").mkdir()
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    return folder


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_job_with_an_adapter_and_a_grammar_has_the_bytes_that_the_original_gives(tmp_path, family):
    jobs = Jobs(tmp_path, family)
    tiny_checkpoint(jobs.model, family, rms_norm_eps=1e-5, rope_theta=300.0)
    adapter = tiny_adapter(tmp_path / "adapter", jobs.model, targets=r"_proj$|w\d$", saves="norm")
    rows = [*prompts(2), {"prompt": "Count.", "regex": "[0-9]{3}"}, {"prompt": "Well?", "choices": ["Yes", "No"]}]
    settings = {"model__adapter": adapter, "sampling__logprobs": True}
    assert jobs.run(rows, **settings).status == 0
    jobs.run(out=tmp_path / "gguf", model__path=tiny_gguf(tmp_path / "tiny.gguf", jobs.model), **settings)
    assert jobs.bytes(tmp_path / "gguf") == jobs.bytes()


def test_ranks_and_a_draft_model_change_no_bit(jobs):
    drafts = SpeculationSettings("cascade", models=[str(jobs.model)], adaptive=False)
    assert result_hash(jobs.model, 2, drafts) == result_hash(jobs.model, 1)


def test_a_quantized_file_drafts_for_its_original(jobs):
    drafts = SpeculationSettings("draft", models=[str(jobs.model)], adaptive=False)
    assert result_hash(jobs.original, 1, drafts) == result_hash(jobs.original, 1)


def test_a_draft_model_may_be_a_tag_on_the_hub(published, source):  # noqa: F811
    drafts = SpeculationSettings("draft", models=[f"{NAME}:Q4_K_M"], adaptive=False)
    assert result_hash(source, 1, drafts) == result_hash(source, 1)


def test_a_job_resumes_with_the_file_renamed_and_not_with_another(jobs, tmp_path, capfd):
    jobs.run(prompts(2))
    jobs.run(prompts(3), model__path=jobs.model.rename(tmp_path / "renamed.gguf"))
    assert (len(jobs.requests), len(jobs.results())) == (1, 3)
    assert jobs.run(model__path=tiny_gguf(tmp_path / "renamed.gguf", jobs.original, {"": "Q8_0"})).status
    assert "the model was" in capfd.readouterr().err


def test_a_sweep_over_files_and_tokenizers_gives_each_job_a_folder(main, tmp_path, template):
    tiny_gguf(tmp_path / "a-Q4_0.gguf", tmp_path / "model", {"": "Q4_0"})
    grid = "model.path=a-Q4_0.gguf,model", "model.tokenizer=null,template"
    arguments = "input.path=rows.jsonl", "output.dir=sweep", "device=cpu", "device.threads=1", "sampling.max_tokens=2"
    assert main("-m", *grid, *arguments, tiny=False)[0] == 0
    stored = [json.loads(file.read_text())["settings"] for file in tmp_path.glob("sweep/*/job.json")]
    assert len({(it["model.revision"], it["model.tokenizer"]) for it in stored}) == 4


def test_verify_finds_the_file_and_the_tokenizer_and_notices_a_change(jobs, template, verify, tmp_path):  # noqa: F811
    jobs.run(prompts(2), model__tokenizer=template)
    assert verify(jobs.out)[0] == 0
    moved = [
        f"model.{key}={it.rename(tmp_path / key)}" for key, it in {"path": jobs.model, "tokenizer": template}.items()
    ]
    assert "Give model.path=" in verify(jobs.out)[1]
    assert verify(jobs.out, *moved)[0] == 0
    (tmp_path / "tokenizer/chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "Give model.tokenizer= with the files" in verify(jobs.out, *moved)[1]


def test_verify_pins_a_tags_commit_and_refuses_another_type(published, verify, tmp_path):  # noqa: F811
    jobs = Jobs(tmp_path)
    jobs.run(prompts(1), model__path=f"{NAME}:Q4_K_M")
    next(tmp_path.glob("cache/*/refs/main")).write_text("f" * 40)
    assert verify(jobs.out)[0] == 0
    assert "Give model.path=" in verify(jobs.out, f"model.path={NAME}:F16")[1]


@pytest.mark.slow
def test_a_split_file_and_its_tokenizer_travel_to_a_worker_that_lacks_them(jobs, tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")
    from paddlewheel.runner.cluster.transfer import pin_checkpoints, with_copies

    monkeypatch.setattr(ray, "put", bytes)
    monkeypatch.setattr(ray, "get", bytes)
    (driver := tmp_path / "driver").mkdir()
    unknown = {"tokenizer.ggml.pre": "unknown"}
    file = tiny_gguf(driver / "a.gguf", jobs.original, metadata=unknown, split_max_tensors=12)
    tokenizer = shutil.copytree(jobs.original, driver / "tokenizer")
    launch, transfers = pin_checkpoints(Keywords({"tokenizer": str(tokenizer)}).launch(file, "cpu", 1, "none"))
    before = launch.model.open()
    assert [transfer.is_here() for transfer in transfers] == [True, True]
    for transfer in transfers:
        transfer.pack()
    expected = before.fingerprint, before.tokenizer_fingerprint
    shutil.rmtree(driver)
    assert [transfer.is_here() for transfer in transfers] == [False, False]
    copies = {it.path: it.unpack(tmp_path / f"copy {at}") for at, it in enumerate(transfers)}
    after = with_copies(launch, copies).model.open()
    assert (after.fingerprint, after.tokenizer_fingerprint) == expected


@pytest.mark.slow
def test_the_vllm_port_takes_a_file_and_a_tokenizer(jobs, template):
    (jobs.folder / "generation_config.json").write_text('{"max_new_tokens": 3}')  # some other model's
    llm = LLM(str(jobs.model), tokenizer=str(template), quantization="gguf", load_format="gguf")
    talk = [{"role": "user", "content": "the"}]
    (output,) = llm.chat(talk, use_tqdm=False)
    assert llm.get_default_sampling_params().max_tokens != 3
    assert output.prompt_token_ids == llm.get_tokenizer().apply_chat_template(talk)["input_ids"] == [START, 260]


@pytest.mark.parametrize("model", ["model", "original"])
def test_another_template_changes_the_prompts_and_makes_another_job(jobs, template, model, capfd):
    settings = {"model__path": getattr(jobs, model), "model__tokenizer": template}
    jobs.run([{"prompt": "the"}], **settings)
    assert list(jobs.requests[0].prompt) == [START, 260]
    assert jobs.run(model__path=getattr(jobs, model)).status
    assert "model.tokenizer was" in capfd.readouterr().err
    checkpoint = Checkpoint.open(settings["model__path"], tokenizer=str(template))
    (template / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert jobs.run(**settings).status
    assert "model.tokenizer was" in capfd.readouterr().err
    with pytest.raises(SetupError, match=r"The tokenizer .* changed while it was in use"):
        checkpoint.check_unchanged()


def test_a_tokenizer_from_the_hub_comes_without_weights_and_serves_a_folder_that_has_none(hub, jobs):  # noqa: F811
    jobs.run(prompts(2), model__path=jobs.original)
    (jobs.original / "tokenizer.json").unlink()
    jobs.run(out=jobs.folder / "other", model__path=jobs.original, model__tokenizer=NAME)
    assert jobs.bytes(jobs.folder / "other") == jobs.bytes()
    assert downloaded(hub) == {"tokenizer.json", "tokenizer_config.json"}


def test_a_tokenizer_that_cannot_be_the_models_is_refused(jobs, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(SetupError, match=r"neither tokenizer\.json nor a chat template"):
        Checkpoint.open(jobs.model, tokenizer=str(empty))
    with pytest.raises(SetupError, match=r"a file\. Name a folder"):
        Checkpoint.open(jobs.model, tokenizer=str(jobs.original / "tokenizer.json"))
    with pytest.raises(SetupError, match="has 267 tokens, and the model has 100"):
        Checkpoint.open(tiny_checkpoint(tmp_path / "small", vocab_size=100), tokenizer=str(jobs.original))
