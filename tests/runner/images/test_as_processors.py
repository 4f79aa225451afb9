"""A row's tokens are those of transformers' processors, with the published templates."""

import json
import shutil
from datetime import date
from pathlib import Path

import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.runner.prompts.cutting import ImageCutter
from paddlewheel.runner.prompts.prompter import prompter_for
from paddlewheel.runner.prompts.row_images import marked_turns
from paddlewheel.runner.prompts.row_spec import RowParser
from paddlewheel.runner.readers.images.pinning import Pinner
from paddlewheel.runner.readers.images.stash import Stash
from paddlewheel.runner.readers.records import Record
from paddlewheel.runner.settings.input import InputSettings
from paddlewheel.runner.settings.sampling import SamplingParams
from paddlewheel.runner.text.template import ChatTemplate
from paddlewheel.runner.text.tokenizer import Tokenizer
from paddlewheel.runner.text.turns import plain_turns
from tests.checkpoints import PUBLISHED
from tests.runner.images.test_image_input import turn
from tests.towers import picture

WIDE, TALL = ({"type": "image", "image": picture(*size)} for size in ((90, 20), (30, 70)))
CONVERSATIONS = [
    turn(WIDE, "What is it?"),
    turn("Compare ", " these:\n", WIDE, TALL, "\nand say."),
    [
        {"role": "system", "content": "Be brief."},
        *turn(TALL),
        {"role": "assistant", "content": "Noise."},
        *turn("Why?"),
    ],
]


def requests(path, rows):
    checkpoint, settings, stash = Checkpoint.open(path).with_vision(), InputSettings(), Stash()
    parser, cutter = RowParser(checkpoint, settings, SamplingParams()), ImageCutter(settings, stash, lambda: checkpoint)
    prompter = prompter_for(parser, Tokenizer(checkpoint), context=8192, today=date.today(), cutter=cutter)
    pinned = Pinner(settings, stash, lambda: True).each(Record(1, row) for row in rows)
    return [prompter.task(parser.parse(row), [0]).request for row in pinned]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-docling-258M"])
def test_a_real_models_prompts_have_its_processors_tokens(name):
    import transformers

    ours = requests(name, [{"messages": it} for it in CONVERSATIONS])
    processor = transformers.AutoProcessor.from_pretrained(Checkpoint.open(name).folder, backend="pil")
    for request, messages in zip(ours, CONVERSATIONS, strict=True):
        images = [part["image"] for it in messages for part in it["content"] if "image" in part and type(part) is dict]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        assert request.prompt == list(processor(text=text, images=[images])["input_ids"][0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen--Qwen3.5-2B", "google--gemma-3-4b-it", "google--gemma-4-E2B-it"])
def test_a_published_template_writes_images_as_it_does_for_transformers(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    if not (files := sorted(Path(PUBLISHED, name).glob("chat_template.*"))):
        pytest.skip("the published templates are not here")
    source = json.loads(files[0].read_text())["chat_template"] if files[0].suffix == ".json" else files[0].read_text()
    template = ChatTemplate(source, tokens := {"bos_token": "<bos>"})
    theirs, _ = render_jinja_template(CONVERSATIONS, chat_template=source, add_generation_prompt=True, **tokens)
    assert [template.render(plain_turns(list(marked_turns(it))), {}, date.today()) for it in CONVERSATIONS] == theirs


def test_rows_with_images_use_the_processors_template_which_may_know_only_parts(seeing_model, tmp_path):
    folder = shutil.copytree(seeing_model, tmp_path / "model")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": "T:{{ messages[0].content }}"})
    )
    parts = "{% for it in messages %}{% for part in it.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "P:" + parts + "{% endfor %}{% endfor %}"}))
    rows = [{"prompt": "the"}, {"messages": [{"role": "system", "content": "row"}, *turn(WIDE, "the")]}]
    words, pictured = (Tokenizer(Checkpoint.open(folder)).decode(it.prompt) for it in requests(folder, rows))
    assert words == "T:the" and "".join(pictured.split()) == "P:rowthe"
