"""PIL images through `LLM`, `run` and vLLM's interface give the answers of a job on their files."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import paddlewheel
from paddlewheel import vllm
from paddlewheel.runner.engine import load
from tests.pictures import data_url, file_of
from tests.runner.images.test_image_input import turn, url_part
from tests.towers import PLACEHOLDER, picture

PICTURES = [picture(50, 30, seed) for seed in range(4)]
CPU = {"device": "cpu", "threads": 1}


@pytest.fixture
def expected(jobs):
    jobs.run(input__path=jobs.data, input__template="the")
    return [it["token_ids"] for it in jobs.results()]


def tokens(results):
    return [it.get("error") or it["token_ids"] for it in results]


def test_an_llm_loads_its_tower_for_the_first_image_and_loses_no_row_under_way(seeing_model, expected, monkeypatch):
    towers, load_model = [], load.load_model
    monkeypatch.setattr(load, "load_model", lambda *it: towers.append(bool(it[0].vision)) or load_model(*it))
    llm = paddlewheel.LLM(seeing_model, max_batch_size=2, **CPU)
    words = [{"prompt": "the " * count, "max_tokens": count} for count in range(1, 9)]
    alone, other = tokens(llm.generate(words)), llm.generate(words)
    begun = [next(other)]
    assert towers == [False]
    rows = [*words, *({"messages": turn({"type": "image", "image": it}, "the")} for it in PICTURES)]
    assert tokens(llm.generate(rows, max_tokens=6)) == alone + expected
    assert tokens([*begun, *other]) == alone
    assert tokens(llm.generate(PICTURES, template="the", max_tokens=6)) == expected and towers == [False, True]


def test_a_stream_may_write_each_frame_over_the_last_but_not_leave_the_working_directory(jobs, expected, monkeypatch):
    def frames():
        for image in PICTURES:
            image.save("frame.png")
            yield Path("frame.png")

    monkeypatch.chdir(jobs.data)
    llm, asked = paddlewheel.LLM(jobs.model, **CPU), {"image": "image", "template": "the", "max_tokens": 6}
    assert tokens(llm.generate(frames(), **asked)) == expected
    PICTURES[0].save("../outside.png")
    assert "outside the input's folder" in tokens(llm.generate(["../outside.png"], **asked))[0]
    assert tokens(llm.generate(["outside.png"], image_folder="..", **asked)) == expected[:1]


def test_run_takes_images_bytes_and_paths_and_resumes_by_their_content(jobs, expected, monkeypatch):
    def run(images):
        rows = [{"photo": image} for image in images]
        return paddlewheel.run(rows, "../run", model=jobs.model, image="photo", template="the", max_tokens=6, **CPU)

    monkeypatch.chdir(jobs.data)
    images = [PICTURES[0], file_of(PICTURES[1]), "2.png", Path("3.png")]
    table = run(images)
    assert tokens(jobs.results(jobs.folder / "run")) == expected and table.nbytes < 2000 and run(images) == table
    with pytest.raises(paddlewheel.SetupError, match="has changed"):
        run([PICTURES[1], *images[1:]])


@pytest.mark.slow
def test_a_set_of_datasets_gives_its_images(jobs, expected):
    datasets = pytest.importorskip("datasets")
    rows, asked = (
        datasets.Dataset.from_dict({"image": PICTURES}),
        {"image": "image", "template": "the", "max_tokens": 6},
    )
    assert tokens(paddlewheel.LLM(jobs.model, **CPU).generate(rows, **asked)) == expected


def test_a_vllm_script_gives_images_in_prompts_and_in_chats(seeing_model, expected):
    llm, params = vllm.LLM(str(seeing_model)), vllm.SamplingParams(temperature=0, max_tokens=6)
    text = "<|start|>user\n<image>the<|end|>\n<|start|>assistant\n"
    given = [{"prompt": text, "multi_modal_data": {"image": image}} for image in PICTURES]
    chats = [turn(url_part(data_url(PICTURES[0])), "the"), turn({"type": "image_pil", "image_pil": PICTURES[1]}, "the")]
    outputs = llm.generate(given, params, use_tqdm=False) + llm.chat(chats, params, use_tqdm=False)
    assert [list(it.outputs[0].token_ids) for it in outputs] == expected + expected[:2]
    assert {it.prompt_token_ids.count(PLACEHOLDER) for it in outputs} == {63}
    for prompt, asked, cause in [
        (given[0] | {"prompt": "the"}, params, "once for each image"),
        (given[0] | {"multi_modal_data": {"audio": [0.5]}}, params, "audio"),
        (given[0], vllm.SamplingParams(prompt_logprobs=1), "prompt_logprobs"),
    ]:
        with pytest.raises(ValueError, match=cause):
            llm.generate(prompt, asked, use_tqdm=False)


def test_a_template_never_spells_out_an_image(jobs):
    rows, cure = [{"photo": PICTURES[0]}], r"holds an image.*input\.image=photo"
    with pytest.raises(paddlewheel.SetupError, match=cure):
        list(paddlewheel.LLM(jobs.model, **CPU).generate(rows, template="{photo} the"))
    with pytest.raises(paddlewheel.SetupError, match=cure):
        paddlewheel.run(rows, jobs.out, model=jobs.model, column="photo", **CPU)
    table = pa.table({"photo": [{"bytes": file_of(PICTURES[0]), "path": None}]})
    pa.parquet.write_table(table, path := jobs.data / "rows.parquet")
    assert re.search(cure, jobs.run(input__path=path, input__template="{photo} the").error)
