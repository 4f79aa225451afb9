"""Images with everything else that a job does."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.runner.job import loop
from paddlewheel.runner.job.outcome import Status
from paddlewheel.runner.prompts import cutting
from paddlewheel.runner.text.tokenizer import Tokenizer
from tests.heads import with_head
from tests.jobs import read_lines
from tests.pictures import data_url, pdf_of
from tests.runner.images.test_image_input import turn, url_part
from tests.runner.job.test_outdated import as_format_2
from tests.runner.verify.conftest import verify  # noqa: F401
from tests.towers import PLACEHOLDER, STYLES, picture, tiny_vision_checkpoint

ROWS = [{"image": f"{n % 4}.png", "prompt": "the row " * (1 + n // 4)} for n in range(12)]


@pytest.fixture
def decodings(monkeypatch):
    seen, decode = [], cutting.decoded
    monkeypatch.setattr(cutting, "decoded", lambda content, *more: seen.append(content) or decode(content, *more))
    return seen


def answers(jobs, out=None):
    return [it["logprobs"] for it in jobs.results(out)]


def stop_at(last):
    def stop(step):
        if step == last:
            raise KeyboardInterrupt

    return stop


@pytest.mark.parametrize("family", STYLES)
def test_no_speed_setting_or_interruption_changes_a_byte(jobs, family):
    model = tiny_vision_checkpoint(jobs.folder / family, family, max_position_embeddings=512)
    rows = [*ROWS, {"prompt": "the"}, {"image": ["1.png", "0.png"]}, {"image": ["0.png", "1.png"]}, ROWS[0]]
    job = {"model__path": model, "input__image": "image", "sampling__logprobs": True, "sampling__temperature": 0.8}
    assert jobs.run(rows, sampling__n=2, **job).status is Status.DONE
    plain = {"scheduler__plan": False, "scheduler__max_batch_size": 1, "cache__prefix": False}
    tight = {"prefill__chunk_size": 20, "cache__block_size": 16, "cache__num_blocks": 20, "speculation": "suffix"}
    assert (
        jobs.run(out=jobs.folder / "b", on_step=stop_at(40), sampling__n=2, **job, **plain).status is Status.INTERRUPTED
    )
    assert 0 < jobs.run(out=jobs.folder / "b", sampling__n=2, **job, **tight).summary["resumed"] < len(rows)
    assert jobs.bytes(jobs.folder / "b") == jobs.bytes()


def test_rows_with_one_image_run_side_by_side_and_it_is_decoded_and_encoded_once(jobs, decodings):
    summary = jobs.run(ROWS, input__image="image", sampling__logprobs=True, scheduler__max_batch_size=1).summary
    assert len(decodings) == 4 and len(set(map(str, answers(jobs)))) == len(ROWS)
    assert summary["encoded_image_tokens"] == 4 * sum(tile.tokens for tile in jobs.requests[0].tiles)


def test_questions_share_a_decoding_and_each_answers_as_it_would_alone(jobs, decodings):
    questions = {"free": {"ask": "the row"}, "picked": {"ask": "in an", "choices": ["a", "the"]}}
    assert jobs.run(input__path=jobs.data, questions=questions).status is Status.DONE
    assert len(decodings) == 4
    jobs.run(input__path=jobs.data, input__template="the row", out=jobs.folder / "alone")
    alone = [(it["token_ids"], it["prompt_tokens"]) for it in jobs.results(jobs.folder / "alone")]
    assert [(it["token_ids"], it["prompt_tokens"]) for it in jobs.results(jobs.out / "questions/free")] == alone


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_file_whose_pixels_changed_is_neither_resumed_nor_reused(jobs, is_finished):
    job = {"input__path": jobs.data, "sampling__logprobs": True, "scheduler__max_batch_size": 1}
    jobs.run(on_step=None if is_finished else stop_at(15), **job)
    picture(50, 30, 9).save(jobs.data / "0.png")
    assert '(id "0.png") has changed' in jobs.run(**job).error
    jobs.run(output__reuse=jobs.out, **job)
    redone = [it.id for it in jobs.requests]
    assert "0.png" in redone and "1.png" not in redone
    jobs.run(out=jobs.folder / "anew", **job)
    assert jobs.bytes() == jobs.bytes(jobs.folder / "anew")


def test_a_renamed_picture_and_the_untouched_pages_of_an_edited_pdf_are_reused(jobs):
    (jobs.data / "a.pdf").write_bytes(pdf_of([["One"], ["Two"]]))
    jobs.run(input__path=jobs.data)
    (jobs.data / "a.pdf").write_bytes(pdf_of([["New"], ["One"], ["Two"]]))
    (jobs.data / "0.png").rename(jobs.data / "zero.png")
    assert jobs.run(input__path=jobs.data, output__reuse=jobs.out).status is Status.DONE
    assert [it.id for it in jobs.requests] == ["a.pdf#1"] and jobs.results()[-1]["input"]["file"] == "zero.png"


def test_a_file_that_changes_during_the_job_fails_its_row_until_it_is_put_back(jobs, monkeypatch):
    monkeypatch.setattr(cutting, "_AHEAD_ROWS", 0)
    job, last = {"input__path": jobs.data, "scheduler__max_batch_size": 1}, jobs.data / "3.png"
    content = last.read_bytes()
    jobs.run(on_step=lambda _: shutil.copy(jobs.data / "0.png", last), **job)
    assert ["has changed since" in it.get("error", "") for it in jobs.results()] == [False, False, False, True]
    last.write_bytes(content)
    assert jobs.run(**job).status is Status.DONE and [it.id for it in jobs.requests] == ["3.png"]


def test_images_are_cut_ahead_but_only_so_many_bytes_of_them(jobs, decodings, monkeypatch):
    for seed in range(4, 30):
        picture(50, 30, seed).save(jobs.data / f"{seed}.png")
    image_bytes, started, start = 7 * 38 * 38 * 3, [], cutting.ImageCutter._start
    monkeypatch.setattr(cutting, "AHEAD_BYTES", 5 * image_bytes)
    monkeypatch.setattr(loop, "available_memory", lambda: loop._MEMORY_FOR_TILES * 3 * image_bytes)
    monkeypatch.setattr(cutting.ImageCutter, "_start", lambda *it: started.append(1) or start(*it))
    ahead, taken = [], []

    def note(_):
        ahead.append(len(started) - len(jobs.requests))
        taken.append(len(jobs.requests))

    jobs.run(input__path=jobs.data, on_step=note)
    assert max(ahead) == 5 and taken[0] == 3 and len(decodings) == 30


def test_truncation_and_chunks_cut_the_text_and_never_an_image(jobs):
    long = "the row in an inner " * 100
    rows = [{"prompt": long, "image": "0.png"}, {"messages": turn(long, url_part("0.png"), "the", url_part("1.png"))}]
    jobs.run(rows, input__image="image", input__overlong="truncate", model__max_length=220)
    assert [it.get("truncated") for it in jobs.results()] == [True, True]
    assert sorted(it.prompt.count(PLACEHOLDER) for it in jobs.requests) == [63, 126]
    jobs.run(rows[:1], input__image="image", input__chunk_tokens=200, output__overwrite=True, scheduler__plan=False)
    assert len(jobs.requests) > 1 and {it.prompt.count(PLACEHOLDER) for it in jobs.requests} == {63}


def test_a_template_places_the_images_and_a_row_of_only_images_gets_an_instruction(jobs):
    def prompt(**settings):
        jobs.run(
            [{"image": ["0.png", "1.png"], "word": "a"}],
            input__image="image",
            model__image_tokens=9,
            output__overwrite=True,
            **settings,
        )
        text = Tokenizer(Checkpoint.open(jobs.model)).decode(jobs.requests[0].prompt, False)
        image = f"<fake_token_around_image><global-img>{'<image>' * 9}<fake_token_around_image>"
        return text.replace(image, "@").removeprefix("<|start|>user\n").partition("<|end|>")[0]

    assert prompt() == "@@Describe this image."
    assert prompt(input__ask="Is it {word}?") == "@@Is it a?"
    assert prompt(input__template="See {image} and {word}", input__ask="So?") == "See @@ and a\n\nSo?"


def test_a_dry_run_predicts_the_work_and_names_a_damaged_image(jobs, capfd):
    (jobs.data / "4.png").write_bytes(b"")
    assert jobs.run(input__path=jobs.data, dry_run=True).status is Status.ROWS_FAILED and not jobs.loads
    said = "".join(capfd.readouterr())
    assert '"4.png" is empty' in said and "4 ready, 1 would fail" in said and "<global-img><image>×9" in said


def test_shards_and_retries_give_the_whole_jobs_results(jobs):
    rows = [{"messages": turn(url_part(data_url(picture(50, 30, seed))))} for seed in range(4)]
    jobs.run(rows, sampling__retries=1)
    assert {it["attempts"] for it in jobs.results()} == {2}
    for index in range(2):
        jobs.run(out=jobs.folder / str(index), input__shard=f"{index}/2", sampling__retries=1)
    merged = jobs.results(jobs.folder / "0") + jobs.results(jobs.folder / "1")
    assert sorted(merged, key=lambda it: it["id"]) == jobs.results()


@pytest.mark.parametrize("embedded", [False, True])
def test_later_steps_see_the_image_unless_they_have_a_prompt_of_their_own(jobs, embedded):
    rows = [{"image": data_url(picture(50, 30, seed)) if embedded else f"{seed}.png"} for seed in range(2)]
    steps = {
        "first": {},
        "chat": {"input": {"history": "messages", "template": "And then?"}, "output": {"messages": True}},
        "again": {"input": {"sql": "SELECT id, input.image FROM first"}},
        "words": {"input": {"template": "the {text}"}},
        "kept": {"sql": "SELECT messages FROM chat"},
    }
    job = {"input__image": "image", "input__template": "the", "sampling__logprobs": True}
    assert (
        jobs.run(rows, steps=steps, output__format="chat", sampling__choices=["a", "the"], **job).status is Status.DONE
    )
    first, chat, again, words = (jobs.results(jobs.out / name) for name in list(steps)[:4])
    assert [it["choice_probs"] for it in again] == [it["choice_probs"] for it in first]
    assert words[0]["prompt_tokens"] < 63 < first[0]["prompt_tokens"] < chat[0]["prompt_tokens"] < 2 * 63 + 60
    image, text = read_lines(jobs.out / "kept/results.chat.jsonl")[0]["messages"][0]["content"]
    assert image == {"type": "image_url", "image_url": {"url": first[0]["input"]["image"]}} and text["text"] == "the"


def test_an_engine_without_its_tower_is_loaded_again_for_a_step_with_images(jobs):
    steps = {
        "words": {"input": {"template": "the {file}"}},
        "looks": {"input": {"template": "{text}", "image": "file"}},
    }
    assert jobs.run([{"file": "0.png"}], steps=steps).status is Status.DONE
    assert jobs.loads == 2 and [len(it.tiles) for it in jobs.requests] == [0, 7]


def test_a_job_from_before_images_were_read_opens_and_goes_on_without_them(jobs, monkeypatch, warnings):
    rows = [{"prompt": "the"}, {"messages": turn(url_part("0.png"))}]
    with monkeypatch.context() as then:
        then.setattr(Checkpoint, "has_vision_tower", False)
        jobs.run(rows)
    manifest = jobs.out / "job.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"arithmetic": [1]}))
    as_format_2(jobs.out)
    stored = jobs.bytes()
    assert jobs.run().status is Status.ROWS_FAILED and (jobs.loads, jobs.bytes()) == (1, stored)
    assert any("a release that read none" in line for line in warnings)
    for _ in range(2):  # the first rewrites job.json
        assert jobs.run([*rows, {"prompt": "in"}]).status is Status.ROWS_FAILED and jobs.bytes().startswith(stored)
    assert jobs.run(output__overwrite=True).status is Status.DONE


def test_a_question_about_bare_images_replaces_the_instruction_without_a_word(jobs):
    jobs.run(input__path=jobs.data, input__ask="So?", input__limit=1)
    assert "without a prompt" not in (jobs.out / "job.log").read_text()
    jobs.run(input__path=jobs.data, input__limit=2, output__overwrite=True)
    assert (jobs.out / "job.log").read_text().count('without a prompt get "Describe this image."') == 1


def test_an_mtp_head_drafts_for_prompts_with_images_and_changes_no_byte(jobs):
    model = tiny_vision_checkpoint(jobs.folder / "qwen", "qwen3_5", max_position_embeddings=512)
    head = load_file(with_head(jobs.folder, "qwen3_5_text")[0] / "mtp.safetensors")
    save_file(load_file(model / "model.safetensors") | head, model / "model.safetensors")
    job = {"model__path": model, "input__image": "image", "sampling__logprobs": True, "sampling__max_tokens": 16}
    job |= {"sampling__temperature": 4.0, "sampling__n": 2}  # with so much shared noise, a random head is often right
    jobs.run([*ROWS[:6], {"prompt": "the"}, {"image": ["1.png", "0.png"]}], **job)
    tight = {"prefill__chunk_size": 7, "cache__block_size": 16, "scheduler__max_batch_size": 3}
    summary = jobs.run(out=jobs.folder / "b", speculation="heads", **job, **tight).summary
    assert summary["acceptance_by_drafter"]["mtp"] and jobs.bytes(jobs.folder / "b") == jobs.bytes()


def test_verifying_reads_the_images_again_and_takes_no_permission_from_the_folder(jobs, verify):  # noqa: F811
    jobs.run(ROWS[:2], input__image="image")
    assert verify(jobs.out)[0] == 0
    picture(50, 30, 9).save(jobs.data / "0.png")
    status, said = verify(jobs.out)
    assert status != 0 and "has changed" in said

    shutil.copy(jobs.data / "1.png", jobs.folder)
    jobs.run([{"image": "../1.png"}, *ROWS[:1]], input__image="image", input__fetch_images=True, output__overwrite=True)
    assert verify(jobs.out)[0] != 0 and verify(jobs.out, "input.fetch_images=true")[0] == 0
