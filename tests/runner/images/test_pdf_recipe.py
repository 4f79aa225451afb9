"""The command of docs/images.md that reads PDFs, with the real model."""

import csv
import shutil

import pytest

from tests.jobs import MAIN, read_lines


@pytest.mark.slow
def test_granite_docling_reads_known_words_back_and_the_recipe_joins_the_pages(main, tmp_path):
    shutil.copytree(MAIN.parent / "examples", "examples")
    small = ("model.image_tokens=320", "input.limit=2", "device.threads=1")  # five tiles are enough
    status, _, said = main("examples/pdfs.yaml", "output.dir=out", *small, tiny=False)
    assert status == 0, said
    pages = read_lines(tmp_path / "out/pages/results.jsonl")
    assert [it["id"] for it in pages] == ["harbour.pdf#1", "harbour.pdf#2"]
    assert all(it["doctags"].startswith("<doctag>") and "<" not in it["text"] for it in pages)
    with (tmp_path / "out/documents/results.csv").open(encoding="utf-8-sig", newline="") as file:
        (harbour,) = csv.DictReader(file)
    assert (harbour["file"], harbour["pages"], harbour["incomplete_pages"]) == ("harbour.pdf", "2", "0")
    assert 0 < harbour["text"].find("north pier is closed for repairs") < harbour["text"].find("twelve euros a night")
