"""Every way to give an image makes the same request, and a row reaches only what it may."""

import base64
import csv
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from paddlewheel.ops import SetupError
from paddlewheel.runner.job.outcome import Status
from paddlewheel.runner.readers.document_files import with_default_column
from paddlewheel.runner.settings.input import InputSettings
from tests.pages import Page
from tests.pictures import data_url, file_of, pdf_of
from tests.runner.readers.test_urls import server  # noqa: F401
from tests.towers import picture

FIRST = picture(50, 30, 0)
PNG, URL = file_of(FIRST), data_url(FIRST)


def turn(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": it} if type(it) is str else it for it in parts]}]


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def errors(jobs):
    return {it["id"]: it.get("error") for it in jobs.results()}


def test_a_folder_gives_a_row_for_each_picture_and_page(jobs, warnings):
    (jobs.data / "more").mkdir()
    (jobs.data / "more/a.pdf").write_bytes(pdf_of([["One"], ["Two"]]))
    (jobs.data / "more/b.pdf").write_bytes(b"%PDF-1.4 and no more")
    FIRST.save(jobs.data / "fax.tif", save_all=True, append_images=[picture(50, 30, 1)])
    for name, content in {"10.JPG": PNG[:-100], "0.txt": b"a caption", "film.mp4": b"", ".hidden.png": PNG}.items():
        (jobs.data / name).write_bytes(content)
    assert jobs.run(input__path=jobs.data).status is Status.ROWS_FAILED
    by_id = {it["id"]: it for it in jobs.results()}
    pages = ["fax.tif#1", "fax.tif#2", "more/a.pdf#1", "more/a.pdf#2"]
    assert list(by_id) == ["0.png", "1.png", "2.png", "3.png", "10.JPG", *pages, "more/b.pdf"]
    assert [id for id, it in by_id.items() if f'the image "{id}" is damaged' in it.get("error", "")] == [
        "10.JPG",
        "more/b.pdf",
    ]
    assert by_id["more/a.pdf#2"]["input"].items() >= {"file": "more/a.pdf", "page": 2, "image": "more/a.pdf#2"}.items()
    assert [by_id[id]["token_ids"] for id in pages[:2]] == [by_id[id]["token_ids"] for id in ("0.png", "1.png")]
    assert len(jobs.requests) == 6  # the fax's pages have the pixels of two other rows
    assert any('"0.txt", "film.mp4" are passed over' in line for line in warnings)


@pytest.mark.parametrize(
    ("names", "path", "are_pictures"),
    [
        ("a.pdf b.pdf README.md", "", True),
        ("cats/a.jpg dogs/b.jpg", "", True),
        ("a.png a.json", "*.png", True),
        ("a.webp", "a.webp", True),
        ("a.png guide.md", "", False),
        ("a.pdf b.txt", "", False),
        ("a.png rows.csv", "", False),
        ("prompts.txt figures/a.png", "", False),
    ],
)
def test_pictures_beside_documents_or_rows_only_illustrate_them(tmp_path, names, path, are_pictures):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert (with_default_column(InputSettings(path=str(tmp_path / path))).image == "image") == are_pictures


def test_every_way_to_give_an_image_makes_one_request(jobs):
    encoded = base64.b64encode(PNG).decode()
    own = ["0.png", ["0.png"], '["0.png"]', " 0.png", {"path": "0.png", "bytes": None}, URL, encoded.rstrip("=")]
    own += [str(jobs.data / "0.png"), (jobs.data / "0.png").as_uri()]
    own += [f"data:None;base64,{encoded}", f"data:png;base64, {base64.encodebytes(PNG).decode()}"]
    own += [base64.b64encode(file_of(FIRST, "TIFF")).decode()]
    parts = [url_part(URL), url_part("0.png"), {"type": "input_image", "image_url": URL}]
    parts += [{"type": "image", "path": "0.png"}, {"type": "image", "source": {"type": "base64", "data": encoded}}]
    spelled = "<|start|>user\n<image>the<|end|>\n<|start|>assistant\n"
    rows = [
        *({"Photo": image, "prompt": "the"} for image in own),
        *({"messages": turn(part, "the")} for part in parts),
        {"photo": "0.png", "messages": turn({"type": "image"}, "the")},
        {"photo": "0.png", "messages": [{"role": "user", "content": "the"}]},
        {"messages": [{"role": "user", "content": "the", "images": [encoded]}]},
        {"prompt": spelled, "multi_modal_data": {"image": "0.png"}},
        {
            "custom_id": "c",
            "url": "/v1/chat/completions",
            "body": {"messages": turn(parts[0], "the"), "temperature": 0},
        },
    ]
    assert jobs.run(rows, input__image="photo", scheduler__plan=False, output__format="csv").status is Status.DONE
    assert len(jobs.requests) == len(rows) and len({(*it.prompt, it.tiles) for it in jobs.requests}) == 1
    assert not any(encoded[:80].encode() in file.read_bytes() for file in jobs.out.iterdir() if file.is_file())


@pytest.mark.parametrize("sql", [None, "SELECT id, picture AS photo FROM input"])
def test_bytes_in_parquet_give_the_answers_of_their_files_and_stay_out_of_the_results(jobs, sql):
    files = [(jobs.data / f"{seed}.png").read_bytes() for seed in range(4)]
    images = [{"bytes": content, "path": "elsewhere.png"} for content in files]  # as `datasets` stores them
    pa.parquet.write_table(pa.table({"picture" if sql else "photo": images}), table := jobs.folder / "rows.parquet")
    jobs.run(input__path=jobs.data, input__template="the", out=(of_files := jobs.folder / "of files"))
    jobs.run(input__path=table, input__image="photo", input__template="the", input__sql=sql)
    assert [it["token_ids"] for it in jobs.results()] == [it["token_ids"] for it in jobs.results(of_files)]
    assert len({str(it["token_ids"]) for it in jobs.results()}) > 1 and len(jobs.bytes()) < min(map(len, files))


def test_what_only_begins_like_an_image_stays_as_it_is(jobs):
    data = {"about": f"{URL[:99]} is how it starts", "notes": "data:text/plain;base64," + "QUJD" * 20}
    table = {"id": [f"UklGR{'a' * 50}.png"], "photo": [PNG], "md5": [b"BM" + b"0" * 14]}
    pa.parquet.write_table(pa.table(table | {key: [it] for key, it in data.items()}), path := jobs.data / "a.parquet")
    jobs.run(input__path=path, input__image="photo", input__template="{about}")
    (result,) = jobs.results()
    assert result["id"] == table["id"][0] and result["input"].items() >= (data | {"md5": "BM" + "0" * 14}).items()


def test_names_from_macos_and_from_windows_archives_are_found_in_a_folder_and_by_rows(jobs):
    (folder := jobs.folder / "names").mkdir()
    for name in ("cafe\u0301.png", "th\xe9.png", os.fsdecode(b"\xe9t\xe9.png")):
        (folder / name).write_bytes(PNG)
    (folder / "A.PDF").write_bytes(pdf_of([["One"], ["Two"]]))
    assert jobs.run(input__path=folder).status is Status.DONE and len(errors(jobs)) == 5
    rows = [{"image": name} for name in (*errors(jobs), "the\u0301.png", " A.PDF#2 ", "A.PDF#page=2")]
    named = jobs.run(rows, input__image="image", input__image_folder=folder, output__overwrite=True)
    assert named.status is Status.DONE and len(jobs.requests) == 3


def test_a_setting_that_misses_the_pictures_gets_its_cure(jobs):
    (jobs.data / "0.png.json").write_text('{"title": "as a photo service exports it"}')
    assert "input.format=images" in jobs.run(input__path=jobs.data).error
    assert "input.format=images" in jobs.run(input__path=jobs.data, input__template="Caption it.").error
    assert "fotos, which cannot be read" in jobs.run(input__path=jobs.folder / "fotos", input__format="images").error
    with pytest.raises(SetupError, match=r"give its file as input\.path"):
        InputSettings(prompt="What is it?", image="0.png")


def test_a_table_of_paths_needs_no_other_column(jobs):
    (table := jobs.data / "rows.csv").write_bytes(b"\xef\xbb\xbfFile Name;label\r\n0.png;a\r\n;b\r\n.\\1.png;c\r\n")
    jobs.run(input__path=table, input__image="file_name")
    assert errors(jobs) == {0: None, 1: 'line 3: the row has no image in "file_name"', 2: None}
    assert "No row of the input has an image" in jobs.run(input__path=table, input__image="label").error
    assert 'input.image is "photo", which the input lacks' in jobs.run(input__path=table, input__image="photo").error


def test_a_row_reads_nothing_outside_the_inputs_folder_unless_that_is_allowed(jobs, server):  # noqa: F811
    (secret := jobs.folder / "secret.png").write_bytes(PNG)
    (jobs.data / "link.png").symlink_to(secret)
    (jobs.data / "up").symlink_to(jobs.folder)
    (jobs.folder / "data-too").mkdir()
    (jobs.folder / "data-too/a.png").write_bytes(PNG)
    paths = ["../secret.png", str(secret), secret.as_uri(), "link.png", "up/secret.png", "..\\secret.png"]
    paths += ["../data-too/a.png"]
    url = f"http://{server.host}/secret.png"
    rows = [{"id": name, "messages": turn(url_part(name))} for name in ("0.png", url, *paths, "../absent.png")]
    jobs.run(rows)
    failures = errors(jobs)
    assert failures["0.png"] is None and "is a URL" in failures[url] and not server.asked
    assert all("is outside the input's folder" in failures[name] for name in (*paths, "../absent.png"))

    jobs.run(input__fetch_images=True, output__overwrite=True)
    assert [id for id, error in errors(jobs).items() if error] == ["../absent.png"]
    assert server.asked.count("/secret.png") == 2  # its size and its bytes, which are then kept
    assert len(jobs.requests) == 1

    jobs.run(
        [{"image": it} for it in ("secret.png", url)],
        input__image="image",
        input__image_folder=jobs.folder,
        output__overwrite=True,
    )
    assert [bool(error) for error in errors(jobs).values()] == [False, True]


def test_a_folders_links_lead_outside_only_if_that_is_allowed_or_the_link_is_the_input(jobs):
    (jobs.folder / "secret.png").write_bytes(PNG)
    (jobs.folder / "secret.pdf").write_bytes(pdf_of([["a"]]))
    for name in ("secret.png", "secret.pdf"):
        (jobs.data / name).symlink_to(jobs.folder / name)
    jobs.run(input__path=jobs.data)
    assert [id for id, error in errors(jobs).items() if error and "outside" in error] == ["secret.pdf", "secret.png"]
    assert jobs.run(input__path=jobs.data, input__fetch_images=True, output__overwrite=True).status is Status.DONE
    assert jobs.run(input__path=jobs.data / "secret.png", output__overwrite=True).status is Status.DONE


def test_rows_from_a_server_cannot_name_its_other_files_but_a_folder_there_is_read(jobs, server):  # noqa: F811
    rows = [{"image": URL}, {"prompt": "the", "image": "0.png"}, {"image": str(jobs.data / "0.png")}]
    jobs.run(rows, input__path=f"http://{server.host}/data/rows.jsonl", input__image="image")
    assert [bool(error) for error in errors(jobs).values()] == [False, True, True] and "/data/0.png" not in server.asked
    assert jobs.run(input__path=f"http://{server.host}/data/*.png", output__overwrite=True).status is Status.DONE
    assert len(jobs.requests) == 4


def test_a_bad_image_fails_its_row_by_name(jobs, server):  # noqa: F811
    os.mkfifo(jobs.data / "pipe.png")
    causes = [
        ({"image": "absent.png"}, '"absent.png" does not exist'),
        ({"image": "pipe.png"}, "is no regular file"),
        ({"image": "a\0.png"}, "zero byte"),
        ({"image": "a" * 5000}, "cannot be read"),
        ({"image": "rows.jsonl"}, "cannot be read as an image"),
        ({"image": f"http://{server.host}/private.png?token=hunter2"}, "cannot be fetched: the server answers 403"),
        ({"image": URL[:-201]}, "damaged"),
        ({"image": ["0.png"] * 9}, "567 tokens, and the context has 512: lower model.image_tokens"),
        ({"image": "data:video/mp4;base64," + "A" * 80}, 'a data URL of "video/mp4"'),
        ({"messages": turn(url_part(""))}, "has no name"),
        ({"messages": turn({"type": "image"}, "the")}, "name its field in input.image"),
        ({"image": 7}, "is given as 7"),
        ({"image": {"picture": "0.png"}}, 'an object with "picture"'),
        ({"image": "sha256:" + "0" * 32}, "is not kept"),
        ({"image": "0.png", "prompt": "<image> the"}, 'spells "<image>"'),
        ({"image": "0.png", "messages": turn({"type": "image"}, {"type": "image"})}, "places for 2 images"),
        ({"image": "0.png", "messages": turn({"type": "video_url"})}, "holds video"),
        ({"messages": turn({"type": "input_audio"})}, "holds audio"),
        ({"prompt": "<image>", "multi_modal_data": {"image": "0.png", "video": "a.mp4"}}, 'has "video"'),
        ({"image": "0.png", "multi_modal_data": {"audio": "a.wav"}}, 'has "audio"'),
        ({"prompt": "the", "multi_modal_data": {"image": "0.png"}}, "once for each image"),
    ]
    jobs.run([*(row for row, _ in causes), {"image": "0.png"}], input__image="image", input__fetch_images=True)
    *failures, last = errors(jobs).values()
    assert [(cause, error) for (_, cause), error in zip(causes, failures, strict=True) if cause not in str(error)] == []
    assert last is None and "hunter2" not in str(failures)
    assert jobs.results()[0]["input"] == {"image": "absent.png", "image_digests": "-"}


def test_a_model_without_a_tower_refuses_images_and_answers_the_other_rows(jobs, warnings):
    assert "has no vision tower" in jobs.run(model__path=jobs.blind, input__path=jobs.data).error
    jobs.run([{"prompt": "the"}, {"messages": turn(url_part(URL))}], model__path=jobs.blind)
    assert errors(jobs)[0] is None and "vision tower" in errors(jobs)[1]
    assert sum("has no vision tower" in line for line in warnings) == 2


def test_a_column_of_images_that_is_not_named_gets_one_warning(jobs, warnings):
    jobs.run([{"prompt": "the", "image_path": "0.png"}] * 2)
    assert sum("set input.image=image_path" in line for line in warnings) == 1 and not jobs.requests[0].tiles


def test_a_film_or_a_template_with_nothing_to_fill_is_refused(jobs):
    (jobs.data / "film.mp4").touch()
    assert "video or audio" in jobs.run(input__path=jobs.data / "film.mp4").error
    assert "names no field" in jobs.run([{"image": "0.png"}], input__template="What is it?").error


def test_the_report_shows_thumbnails_within_the_page(jobs):
    Image.new("RGB", (900, 600), "red").save(jobs.data / "0.png")
    jobs.run(input__path=jobs.data, output__report=True, output__format="csv")
    sources = [it["src"].partition("data:image/jpeg;base64,") for it in Page(jobs.out / "report.html").find("img")]
    first = Image.open(io.BytesIO(base64.b64decode(sources[0][2])))
    assert [it[0] for it in sources] == [""] * 4 and first.size == (320, 213) and first.getpixel((9, 9))[0] > 250
    with (jobs.out / "results.csv").open(encoding="utf-8-sig") as file:
        assert [(row["file"], row["page"]) for row in csv.DictReader(file)] == [(f"{n}.png", "1") for n in range(4)]
    assert json.loads((jobs.out / "summary.json").read_text())["encoded_image_tokens"] > 0
