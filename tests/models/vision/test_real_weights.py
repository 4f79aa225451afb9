"""SmolVLM and granite-docling give transformers' greedy tokens on drawn pictures and a rendered page.

The tests take one tile of an image. To check the models' own 13 to 17, which takes some minutes:

    python -m tests.models.vision.test_real_weights
"""

import io

import pytest
from PIL import Image, ImageDraw, ImageFont

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from tests.models.oracle import assert_same_greedy_answers
from tests.models.vision.oracle import our_answers, our_requests, transformers_answers
from tests.runners import make_runner

pytestmark = pytest.mark.slow

SMOLVLM, DOCLING = "HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-docling-258M"
PROMPTS = {
    SMOLVLM: "<|im_start|>User:<image>Describe this image.<end_of_utterance>\nAssistant:",
    DOCLING: "<|start_of_role|>user<|end_of_role|><image>Convert this page to docling.<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>",
}
LINES = ["Harbour report", "The paddle steamer left at dawn.", "It carried forty barrels of apples."]


def drawing():
    image = Image.new("RGB", (640, 300), "skyblue")
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 220, 640, 300), "green"), pen.ellipse((480, 20, 580, 120), "yellow")
    pen.rectangle((120, 130, 260, 240), "white"), pen.polygon([(100, 130), (190, 60), (280, 130)], "red")
    return image


def page():
    """A letter-sized PDF, rendered as a job's pages are."""
    import pypdfium2

    image, file = Image.new("RGB", (1275, 1650), "white"), io.BytesIO()
    for number, line in enumerate(LINES):
        font = ImageFont.load_default(48 if number else 72)
        ImageDraw.Draw(image).text((150, 150 + 130 * number), line, "black", font)
    image.save(file, "PDF", resolution=150)
    return pypdfium2.PdfDocument(file.getvalue())[0].render(scale=2).to_pil().convert("RGB")


def compare(name, images, steps, one_tile=False):
    folder, rows = (
        Checkpoint.open(name).with_vision().weight_files()[0].parent,
        [(PROMPTS[name], [it]) for it in images],
    )
    settings = {"size": {"longest_edge": 512}} if one_tile else {}
    prompts, expected = transformers_answers(folder, rows, steps, **settings)
    limit = 64 if one_tile else None
    requests = our_requests(folder, rows, steps, limit)
    assert [one.prompt for one in requests] == prompts
    runner = make_runner(name, dtype="float32", sees_images=True, image_tokens=limit, max_length=2048, num_blocks=256)
    assert_same_greedy_answers(our_answers(runner, requests), expected, 2e-3)


@pytest.mark.parametrize(("name", "draw"), [(SMOLVLM, drawing), (DOCLING, page)])
def test_a_real_model_answers_as_transformers_does(name, draw):
    compare(name, [draw()], steps=8, one_tile=True)


if __name__ == "__main__":
    for name in PROMPTS:
        print(name)
        compare(name, [drawing(), page()], steps=32)
