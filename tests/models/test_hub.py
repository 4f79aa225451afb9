"""Fetching by name, from a stand-in hub on a local port."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest

from paddlewheel.models import presets
from paddlewheel.models.checkpoint import Checkpoint
from paddlewheel.ops import SetupError
from paddlewheel.runner.speculation import SpeculationSettings
from tests.checkpoints import tiny_checkpoint
from tests.heads import with_head
from tests.runners import make_runner

NAME, COMMIT = "owner/tiny", "1234567890" * 4


class Hub(BaseHTTPRequestHandler):
    """Serves one model, whose files are those of `server.folder`."""

    def do_GET(self):
        path, files = urlsplit(self.path).path, {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        self.server.requests.append(path)
        if "gated" in path or NAME not in path:
            self.reply(401, error="GatedRepo" if "gated" in path else "RepoNotFound")
        elif "/resolve/" in path:
            self.reply(200, files[path.rpartition("/")[2]])
        elif not path.endswith((NAME, "main", COMMIT)):
            self.reply(404, error="RevisionNotFound")
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": tag(data)} for name, data in files.items()]
            self.reply(200, json.dumps(tree).encode())
        else:
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": tag(body), "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def tag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = tiny_checkpoint(tmp_path / "served"), []
        for name in ("pytorch_model.bin", "consolidated.safetensors", "model.onnx", "modeling.py"):
            (server.folder / name).write_text(name)
        download = huggingface_hub.snapshot_download
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache", "token": False}
        monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **rest: download(name, **rest, **local))
        server.options = local
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def downloaded(hub):
    return {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}


def test_only_needed_files_are_downloaded_and_weights_only_when_asked_for(hub):
    checkpoint = Checkpoint.open(NAME)
    assert checkpoint.fingerprint == COMMIT
    assert downloaded(hub) == {"config.json", "tokenizer.json", "tokenizer_config.json"}
    hub.requests.clear()
    [weights] = checkpoint.weight_files()
    assert downloaded(hub) == {"model.safetensors"}
    assert weights.read_bytes() == (hub.folder / "model.safetensors").read_bytes()


def test_shards_are_downloaded_as_the_index_lists_them(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "a.safetensors")
    (hub.folder / "b.safetensors").write_text("b")
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors", "z": "a.safetensors"}}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert [file.name for file in Checkpoint.open(NAME).weight_files()] == ["a.safetensors", "b.safetensors"]
    assert "consolidated.safetensors" not in downloaded(hub)


def test_the_shard_of_an_mtp_layer_is_downloaded_only_to_draft(hub, tmp_path):
    hub.folder, _ = with_head(tmp_path, "deepseek_v3")
    SpeculationSettings("heads").check(Checkpoint.open(NAME))
    make_runner(NAME)
    assert "mtp.safetensors" not in downloaded(hub)
    make_runner(NAME, None, SpeculationSettings("heads"))
    assert "mtp.safetensors" in downloaded(hub)


def test_an_eagle_head_is_checked_before_its_weights_are_downloaded_and_then_needs_no_request(hub, tmp_path):
    target, _ = with_head(tmp_path, "speculators")
    hub.folder, drafts = tmp_path / "head", SpeculationSettings("heads", models=[NAME])
    drafts.check(Checkpoint.open(target))
    assert downloaded(hub) == {"config.json"}
    make_runner(target, None, drafts)
    hub.requests.clear()
    make_runner(target, None, drafts)
    assert hub.requests == []


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_cached_model_makes_no_request(hub, revision):
    files = Checkpoint.open(NAME, revision).weight_files()
    hub.requests.clear()
    assert Checkpoint.open(NAME, revision).weight_files() == files
    assert hub.requests == []


def test_a_model_whose_weights_were_never_wanted_opens_again_with_no_request_and_no_bar(hub, capfd):
    folder = Checkpoint.open(NAME).folder
    hub.requests.clear()
    capfd.readouterr()
    assert (Checkpoint.open(NAME).folder, hub.requests, capfd.readouterr().err) == (folder, [], "")


@pytest.mark.parametrize("lost", ["tokenizer.json", "tokenizer_config.json"])
def test_an_interrupted_download_is_completed(hub, lost):
    (Checkpoint.open(NAME).weight_files()[0].parent / lost).unlink()
    assert (Checkpoint.open(NAME).folder / lost).is_file()


def test_a_tokenizer_that_another_program_cached_is_not_taken_for_the_whole_model(hub):
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    for file in ("config.json", "tokenizer.json"):
        huggingface_hub.hf_hub_download(NAME, file, **hub.options)
    assert Checkpoint.open(NAME).end_tokens == (2, 9)


def test_a_pinned_revision_is_used_unless_another_is_given(hub, monkeypatch):
    monkeypatch.setitem(presets._REVISIONS, NAME, "pinned")
    with pytest.raises(SetupError, match="has no revision 'pinned'"):
        Checkpoint.open(NAME)
    assert Checkpoint.open(NAME, "main").fingerprint == COMMIT


def test_a_model_with_only_pickled_weights_is_refused_without_fetching_them(hub):
    (hub.folder / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=r"has no model.safetensors"):
        Checkpoint.open(NAME).weight_files()
    assert "pytorch_model.bin" not in downloaded(hub)


@pytest.mark.parametrize(
    ("name", "revision", "words"),
    [
        ("owner/typo", None, "'owner/typo' is neither a folder nor a model on the hub"),
        ("owner/gated", None, "is gated.*hf auth login"),
        (NAME, "v9", "has no revision 'v9'. Check model.revision"),
        ("./no/such/folder", None, "'./no/such/folder' is neither a folder nor a hub name"),
    ],
)
def test_what_the_hub_cannot_give_is_explained(hub, name, revision, words):
    with pytest.raises(SetupError, match=words):
        Checkpoint.open(name, revision)


def test_being_offline_without_a_cached_copy_is_explained(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=r"could not be downloaded.*the network"):
        Checkpoint.open(NAME)
