"""Folders of documents, as people keep them."""

import gzip
import os
import unicodedata
from pathlib import Path

import fsspec
import pytest
from loguru import logger

from paddlewheel.ops import SetupError
from paddlewheel.runner.job.outcome import Status
from paddlewheel.runner.readers import documents
from paddlewheel.runner.readers.formats import read_records
from paddlewheel.runner.settings.input import InputSettings

TEXT = "# Café\n\n“One” line,\nand another.\n"
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def read(path="d", **keys):
    """Each row's text, or else its error, by its id."""
    return {row.fields["id"]: row.error or row.fields["text"] for row in read_records(InputSettings(path, **keys))}


@pytest.mark.parametrize("path", ["d", "d/", "d/**", "d/**/*.*"])
def test_each_document_is_a_row_with_its_path_in_natural_order(path):
    save({"d/10.md": "c", "d/2.MD": "b", "d/sub/deep/1.html": "<p>d", "d/README.md": "e"})
    save({"d/1.md.gz": gzip.compress(b"a"), "d/z.txt": "f\ng", "d/z.html": "h"})
    expected = {"1.md.gz": "a", "2.MD": "b", "10.md": "c", "README.md": "e", "sub/deep/1.html": "<p>d"}
    assert list(read(path).items()) == [*expected.items(), ("z.html", "h"), ("z.txt", "f\ng")]


def test_a_pattern_or_a_name_picks_among_them():
    save({"d [1]/a.md": "a", "d [1]/b.html": "b", "d [1]/sub/README.md": "c"})
    assert read("d [1]/*.md") == read("d [1]/a.md", format="files") == {"a.md": "a"}
    assert read("d [1]/*/README.md") == {"sub/README.md": "c"}
    assert read("d [1]", limit=2) == {"a.md": "a", "b.html": "b"}
    with pytest.raises(SetupError, match=r"gone\.md, which cannot be read"):
        read("gone.md", format="files")


def test_documents_behind_a_url_are_read_alike():
    files = fsspec.filesystem("memory")
    files.pipe({"/notes/a.md": b"a", "/notes/sub/b.html": b"<b>b</b>", "/notes/.hidden.md": b"c"})
    try:
        assert read("memory://notes") == read("memory://notes/**") == {"a.md": "a", "sub/b.html": "<b>b</b>"}
    finally:
        files.rm("/notes", recursive=True)


def test_all_that_is_passed_over_is_named_and_what_cannot_be_read_fails_its_row():
    system = [".DS_Store", ".git/HEAD.md", "~$report.docx", "Thumbs.db", "a.md~", "__MACOSX/a.md"]
    save({f"d/{name}": PNG for name in system} | {"d/a.md": "a", "d/cat.png": PNG, "d/page_files/app.js": "run()"})
    save({"d/scan.pdf": "%PDF-1.4", "d/report.docx": b"PK\3\4", "d/picture.md": PNG})
    log = []
    sink = logger.add(log.append, format="{level} {message}")
    rows = read()
    logger.remove(sink)
    assert list(rows) == ["a.md", "picture.md", "report.docx", "scan.pdf"]
    assert "not utf-8 text" in rows["picture.md"]
    assert "cannot read: save it as Markdown" in rows["report.docx"]
    assert "input.format=images" in rows["scan.pdf"]
    assert log[0].startswith("INFO") and '".DS_Store", ".git"' in log[0] and "and 1 more" in log[0]
    assert log[1].startswith("WARNING") and '"cat.png", "page_files/app.js" are passed over' in log[1]


def test_asked_for_by_name_the_format_takes_any_text(warnings):
    save({"d/a.py": "x = 1\n", "d/b.csv": "prompt\na\n", "d/Makefile": "all:", "d/c.jpeg": PNG, "d/d.bin": b"a\0b"})
    rows = read(format="files")
    assert "zero bytes" in rows.pop("d.bin") and '"c.jpeg" is passed over' in warnings[0]
    assert rows == {"a.py": "x = 1\n", "b.csv": "prompt\na\n", "Makefile": "all:"}
    for path, cause in (("d/*.jpeg", "no file with text"), ("d/*.md", "no file with text"), ("-", "standard input")):
        with pytest.raises(SetupError, match=cause):
            read(path, format="files")


@pytest.mark.parametrize(
    ("shard", "content"),
    [
        ("a.jsonl", '{"prompt": "a"}'),
        ("a.txt", "a"),
        ("a.dat", "a"),
        ("part-00000", '{"prompt": "a"}'),
        ("k=1/a.csv", "prompt\na"),
    ],
)
def test_a_folder_of_rows_stays_one_beside_its_notes(warnings, shard, content):
    save({f"d/{shard}": content, "d/README.md": "About"})
    assert [row.fields["prompt"] for row in read_records(InputSettings("d"))] == ["a"] and not warnings
    save({"d/notes.md": "More"})
    assert [row.fields["prompt"] for row in read_records(InputSettings("d"))] == ["a"]
    assert '"notes.md" is passed over' in warnings[0] and "input.format=files" in warnings[0]


@pytest.mark.parametrize("path", ["d", "d/*"])
@pytest.mark.parametrize("shard", ["a.txt", "a.jsonl"])
def test_rows_stay_rows_among_any_number_of_notes(warnings, path, shard):
    save({f"d/{name}.md": "About" for name in ("README", "CARD", "CHANGES", "docs/a", "docs/b")})
    save({f"d/{shard}": '{"prompt": "a"}\n{"prompt": "b"}' if shard == "a.jsonl" else "a\nb"})
    assert [row.fields["prompt"] for row in read_records(InputSettings(path))] == ["a", "b"]
    assert '"CARD.md"' in warnings[0] and "input.format=files" in warnings[0]


def test_a_card_over_a_folder_of_rows_is_not_taken_for_the_data():
    save({"d/CARD.md": "About", "d/data/train.jsonl": '{"prompt": "a"}'})
    with pytest.raises(SetupError, match="Name one of its folders"):
        read()


def test_a_few_files_of_no_known_kind_do_not_hide_documents():
    save({"d/a.md": "a", "d/b.md": "b", "d/Makefile": "all:", "d/1.png": PNG, "d/2.png": PNG})
    assert read() == {"a.md": "a", "b.md": "b"}


def test_a_lone_markdown_file_has_a_prompt_on_each_line_unless_it_is_cut_into_chunks(warnings):
    save({"d/a.md": "one\ntwo", "d/b.txt": "three"})
    assert [row.fields["prompt"] for row in read_records(InputSettings("d/a.md"))] == ["one", "two"]
    assert "To make it one row, set input.format=files" in warnings[0]
    assert read("d/a.md", chunk_tokens=9) == {"a.md": "one\ntwo"}
    assert read("d", chunk_tokens=9) == {"a.md": "one\ntwo", "b.txt": "three"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_and_line_ends_make_no_difference(encoding, newline):
    save({"d/a.md": TEXT.replace("\n", newline).encode(encoding)})
    assert read() == {"a.md": TEXT}


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", TEXT), ("utf-16", TEXT), ("utf-16-le", "plain")])
def test_a_file_in_another_encoding_fails_alone_until_that_is_named(encoding, text):
    save({"d/old.md": text.encode(encoding), "d/new.md": TEXT})
    rows = read()
    assert rows["new.md"] == TEXT and "set input.encoding" in rows["old.md"]
    assert read("d/o*.md", encoding=encoding) == {"old.md": text}


def test_a_pages_text_is_its_content_with_all_its_markup():
    page = "<title>Rivers</title><script>track()</script><p hidden>10<sup>6</sup> &amp; more\n"
    save({"d/a.html": page})
    assert read() == {"a.html": page}


def test_a_name_gives_one_id_however_the_system_spells_it():
    decomposed = unicodedata.normalize("NFD", "café.md")
    save({f"d/{decomposed}": "a", os.fsdecode(b"d/z\xe9.md"): "b"})
    assert read() == {"café.md": "a", "z\\xe9.md": "b"}
    save({"d/café.md": "c"})
    assert read() == {decomposed: "a", "café.md": "c", "z\\xe9.md": "b"}


@pytest.mark.parametrize("path", ["d", "d/**/*.md", "link"])
def test_no_link_brings_in_a_file_from_outside(warnings, path):
    save({"d/a.md": "a", "private/key.md": "secret"})
    links = {"link": "d", "d/b.md": "a.md", "d/c.md": "../private/key.md", "d/e.md": "gone.md"}
    for link, target in (links | {"d/up": "../private", "d/loop": "."}).items():
        Path(link).symlink_to(target)
    os.mkfifo("d/f.md")
    rows = read(path)
    assert list(rows) == ["a.md", "b.md", "c.md", "e.md", "f.md"] and rows["b.md"] == "a"
    assert "leads outside" in rows["c.md"] and "link to nothing" in rows["e.md"] and "no regular" in rows["f.md"]
    assert '"loop", "up" are passed over' in warnings[0]


def test_a_document_past_a_limit_fails_alone(monkeypatch):
    monkeypatch.setattr(documents, "MAX_ROW_BYTES", 4)
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 8)
    save({"d/a.md": "1234", "d/b.md": "12345", "d/c.md": "123456789"})
    assert "set input.chunk_tokens" in read()["b.md"]
    rows = read(chunk_tokens=2)
    assert (rows["a.md"], rows["b.md"]) == ("1234", "12345") and "split it" in rows["c.md"]


def test_a_documents_text_is_its_prompt_and_an_empty_one_fails(jobs):
    save({"d/a.md": "the inner river", "d/empty.md": ""})
    assert jobs.run(input__path="d").status == Status.ROWS_FAILED
    jobs.run([{"id": "a.md", "text": "the inner river"}], input__column="text", out=Path("by hand"))
    answered, empty = jobs.results()
    assert [answered] == jobs.results(Path("by hand")) and empty["id"] == "empty.md" and "no text" in empty["error"]


@pytest.mark.parametrize(("path", "format"), [("d", "auto"), ("d", "files"), ("d/**", "auto")])
def test_an_output_folder_among_the_documents_is_never_read(jobs, path, format):
    save({"d/a.md": "the river"})
    for name in ("b.md", "c.md"):
        save({f"d/{name}": "an other"})
        outcome = jobs.run(input__path=path, input__format=format, output__report=True, out=Path("d/out"))
        assert outcome.status == Status.DONE, outcome.error
    assert [result["id"] for result in jobs.results(Path("d/out"))] == ["a.md", "b.md", "c.md"]
    assert [request.id for request in jobs.requests] == ["c.md"]
