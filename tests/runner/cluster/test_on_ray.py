"""Real jobs on real Ray clusters, against the same job in one process."""

import ipaddress
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock, patch

import psutil
import pytest

from paddlewheel.ops import SetupError
from paddlewheel.ops.cpu import CpuBackend
from paddlewheel.ops.host import usable_cores
from paddlewheel.runner.cluster import connection
from paddlewheel.runner.cluster.connection import connected
from paddlewheel.runner.settings.cluster import ClusterSettings
from tests.adapters import tiny_adapter
from tests.clusters import TwoNodes
from tests.heads import with_head
from tests.jobs import MAIN, Jobs, prompts, read_lines
from tests.thinkers import thinker
from tests.towers import picture, tiny_vision_checkpoint

pytestmark = pytest.mark.slow

ROWS = 40
PATIENCE_SECONDS = 600  # only a hang takes so long
SETTINGS = {
    "sampling.max_tokens": 12,
    "sampling.temperature": 0.8,
    "sampling.n": 2,
    "sampling.logprobs": True,
    "logging.entropy": True,
    "scheduler.max_batch_size": 4,
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("alone"))
    assert jobs.run(prompts(ROWS), **{key.replace(".", "__"): value for key, value in SETTINGS.items()}).status == 0
    return jobs


@pytest.fixture(scope="module")
def two_nodes():
    with patch.dict(os.environ), closing(TwoNodes()) as nodes:
        yield nodes


class Driver:
    def __init__(self, alone, folder):
        self.alone, self.stage, self.out = alone, folder, folder / "out"
        self.journal = self.out / "results.partial.jsonl"
        self.process = None

    def start(self, *overrides):
        words = [
            *(f"model.path={self.alone.model}", f"input.path={self.alone.input}", f"output.dir={self.out}"),
            *("cluster=ray", "device=cpu", *(f"{key}={value}" for key, value in SETTINGS.items())),
            *("runner._target_=tests.clusters.staged_runner", f"+runner.stage={self.stage}", *overrides),
        ]
        with (self.stage / "stderr").open("w") as errors, (self.stage / "stdout").open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, MAIN, *words], cwd=self.alone.folder, stdout=output, stderr=errors
            )
        return self

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def ends_with(self, status):
        assert self.process.wait(PATIENCE_SECONDS) == status, self.log

    def saved_all_but_one_batch(self):
        """Which is as far as a job gets while one worker is held at its first row."""
        saved = self.journal.read_bytes().count(b"\n") if self.journal.exists() else 0
        return saved == 2 * ROWS - SETTINGS["scheduler.max_batch_size"]

    @property
    def log(self):
        return (self.stage / "stderr").read_text()

    @property
    def summary(self):
        return json.loads((self.out / "summary.json").read_text())


@pytest.fixture
def driver(alone, tmp_path):
    driver = Driver(alone, tmp_path)
    yield driver
    if driver.process:
        driver.process.kill()
        driver.process.wait()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            alive += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return alive


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.skipif(usable_cores() < 2, reason="two workers need two cores")
def test_a_cluster_of_our_own_stays_on_loopback_gives_the_same_bytes_and_leaves_nothing(driver, alone):
    driver.start("cluster.workers=2", "+runner.held=r0", "logging.profile=true", "speculation=suffix")
    driver.wait_for(driver.saved_all_but_one_batch)
    family = psutil.Process(driver.process.pid).children(recursive=True)
    sockets, commands = [], []
    for process in [psutil.Process(driver.process.pid), *family]:
        with suppress(psutil.NoSuchProcess):
            sockets += process.net_connections("inet")
            commands.append(process.cmdline())
    head = next(process for process in family if process.name() == "gcs_server").environ()
    (driver.stage / "go").touch()
    driver.ends_with(0)

    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 5  # head, node, driver and two workers
    assert [each for each in sockets if not all(is_loopback(end.ip) for end in (each.laddr, each.raddr) if end)] == []
    assert not [word for command in commands for word in command if word.endswith(("dashboard.py", "monitor.py"))]
    assert head["RAY_AUTH_MODE"] == "token" and len(head["RAY_AUTH_TOKEN"]) == 64
    wait_until(lambda: not running(family))

    assert alone.bytes(driver.out) == alone.bytes()
    summary = driver.summary
    assert (summary["workers"], summary["worker_restarts"]) == (2, 0)
    assert summary["generated_in_this_run"] == sum(len(result["token_ids"]) for result in alone.results())
    assert (driver.out / "job.log").read_text().count("req_id: ") == 2 * ROWS
    assert {event["pid"] for event in json.loads((driver.out / "profile.json").read_text())["traceEvents"]} == {1, 2}


def test_two_nodes_without_the_model_give_the_same_bytes_though_a_worker_is_killed(driver, alone, two_nodes):
    driver.start(two_nodes.override, "model.path=model", "+runner.fatal_once=r17").ends_with(
        0
    )  # they run in another folder

    assert alone.bytes(driver.out) == alone.bytes()
    assert (driver.stage / "stdout").read_text() == ""
    assert "Sending model to the workers" in driver.log
    assert (driver.summary["workers"], driver.summary["worker_restarts"]) == (2, 1)
    assert len({file.read_text() for file in driver.stage.glob("worker-*")}) == 2


def test_planned_workers_compute_each_document_about_once_and_give_the_bytes_of_no_plan(driver, two_nodes, tmp_path):
    jobs, chance = Jobs(tmp_path), random.Random(0)
    documents = [[chance.randrange(3, 200) for _ in range(320)] for _ in range(12)]
    rows = [{"prompt_token_ids": [*document, 3 + question]} for document in documents for question in range(6)]
    rows += [rows[0] | {"seed": 1}] * 2  # equal requests
    chance.shuffle(rows)
    settings = {key.replace(".", "__"): value for key, value in SETTINGS.items()}
    jobs.run(rows, tmp_path / "alone", scheduler__plan=False, **settings)
    driver.alone = jobs
    driver.start(two_nodes.override, "scheduler.plan=true", "speculation=none", "logging.profile=true").ends_with(0)

    assert jobs.bytes(driver.out) == jobs.bytes(tmp_path / "alone")
    assert driver.summary["duplicates"] == 2
    answers = len(rows) * SETTINGS["sampling.n"] * (1 + SETTINGS["sampling.max_tokens"])
    assert driver.summary["computed_tokens"] <= (12 + 3) * 320 + answers  # the last groups may be split
    assert {event["pid"] for event in json.loads((driver.out / "profile.json").read_text())["traceEvents"]} == {1, 2}


def test_a_worker_of_two_ranks_with_an_adapter_gives_the_same_bytes_though_it_loses_them(driver, two_nodes, tmp_path):
    jobs = driver.alone = Jobs(tmp_path)
    adapter = tiny_adapter(tmp_path / "lora", jobs.model)
    jobs.run(
        prompts(6), tmp_path / "alone", model__adapter=adapter, **{k.replace(".", "__"): v for k, v in SETTINGS.items()}
    )
    staged = "runner._target_=tests.clusters.runner_that_loses_ranks"
    driver.start(two_nodes.override, "cluster.workers=1", "device.parallel=2", "model.adapter=lora", staged).ends_with(
        0
    )

    assert jobs.bytes(driver.out) == jobs.bytes(tmp_path / "alone")
    assert driver.summary["worker_restarts"] == 1


def test_a_worker_without_the_model_drafts_with_its_mtp_layer_and_gives_the_same_bytes(driver, two_nodes, tmp_path):
    jobs = driver.alone = Jobs(tmp_path)
    jobs.model, _ = with_head(tmp_path, "deepseek_v3")
    jobs.run(prompts(6), tmp_path / "alone", **{key.replace(".", "__"): value for key, value in SETTINGS.items()})
    heads = ("model.path=target", "speculation=heads", "speculation.adaptive=false")
    driver.start(two_nodes.override, "cluster.workers=1", *heads).ends_with(0)

    assert jobs.bytes(driver.out) == jobs.bytes(tmp_path / "alone")
    assert "Sending target" in driver.log and driver.summary["acceptance_by_drafter"]["mtp"]


def test_a_worker_without_the_model_or_the_files_sees_images_and_gives_the_same_bytes(driver, two_nodes, tmp_path):
    jobs = driver.alone = Jobs(tmp_path)
    jobs.model, jobs.input = tiny_vision_checkpoint(tmp_path / "seeing"), tmp_path / "pictures"
    jobs.input.mkdir()
    for seed in range(4):
        picture(50, 20, seed).save(jobs.input / f"{seed}.png")
    jobs.run(None, tmp_path / "alone", **{key.replace(".", "__"): value for key, value in SETTINGS.items()})
    driver.start(two_nodes.override, "cluster.workers=1", "model.path=seeing").ends_with(0)

    assert jobs.bytes(driver.out) == jobs.bytes(tmp_path / "alone")
    assert "Sending seeing" in driver.log and driver.summary["encoded_image_tokens"]


def test_a_row_that_keeps_killing_workers_fails_alone(driver, alone, two_nodes):
    driver.start(two_nodes.override, "+runner.fatal=r17").ends_with(3)

    results = read_lines(driver.out / "results.jsonl")
    assert [each for each in results if each["id"] != "r17"] == [
        each for each in alone.results() if each["id"] != "r17"
    ]
    failures = [each for each in results if each["id"] == "r17"]
    assert [(each["sample"], each["retry"]) for each in failures] == [(0, True), (1, True)]
    assert "3 workers died with this row" in failures[0]["error"]


def test_a_stalled_worker_holds_only_its_own_rows_and_a_killed_driver_resumes_to_the_same_bytes(
    driver, alone, two_nodes
):
    driver.start(two_nodes.override, "+runner.held=r0")
    driver.wait_for(driver.saved_all_but_one_batch)
    driver.process.kill()
    driver.process.wait()
    driver.start(two_nodes.override).ends_with(0)

    assert alone.bytes(driver.out) == alone.bytes()
    assert driver.summary["resumed"] == ROWS - 2


def test_workers_go_on_with_their_best_instruction_set_and_the_same_bits(driver, alone, two_nodes):
    begun = {key.replace(".", "__"): value for key, value in SETTINGS.items()}
    alone.run(out=driver.out, backend=CpuBackend(1, "generic"), input__limit=1, **begun)
    driver.start(two_nodes.override, "cluster.workers=1", "input.limit=2").ends_with(0)

    assert (driver.summary["resumed"], driver.summary["backend"]) == (1, "cpu")
    assert driver.summary["isa"] == CpuBackend(1, "no_amx").info.isa
    assert alone.bytes().startswith(alone.bytes(driver.out))


def test_what_a_worker_refuses_reaches_the_user_as_it_would_without_ray(driver, two_nodes):
    driver.start(two_nodes.override, "cluster.workers=1", "cache.num_blocks=2000000000").ends_with(2)

    assert "Error: cache.num_blocks is 2000000000" in driver.log
    assert "Traceback" not in driver.log


def test_rows_whose_reply_is_lost_are_done_again(driver, alone, two_nodes):
    driver.start(two_nodes.override, "+runner.fatal_once=r17", "+runner.ray_error=ObjectLostError").ends_with(0)

    assert alone.bytes(driver.out) == alone.bytes()
    assert driver.summary["worker_restarts"] == 1


def test_a_failure_of_ray_itself_is_named_and_keeps_the_finished_rows(driver, two_nodes):
    driver.start(two_nodes.override, "+runner.fatal_once=r37", "+runner.ray_error=LocalRayletDiedError").ends_with(2)

    assert "Ray failed with LocalRayletDiedError" in driver.log and "Traceback" not in driver.log
    assert read_lines(driver.journal)


def test_a_job_outlives_a_node_and_gives_the_same_bytes(driver, alone, two_nodes):
    """It stands last of those on `two_nodes`, as it leaves one."""
    driver.start(two_nodes.override, "+runner.stall_second_node=true")
    driver.wait_for(driver.saved_all_but_one_batch)
    two_nodes.kill_second()
    driver.ends_with(0)

    assert alone.bytes(driver.out) == alone.bytes()
    assert driver.summary["worker_restarts"] == 1


def test_a_cluster_of_our_own_ends_when_its_driver_is_killed():
    script = "from paddlewheel.runner.cluster.node import private_node\nwith private_node(1): input('up\\n')"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"up\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        assert {"gcs_server", "raylet"} <= {process.name() for process in family}
        parent.kill()
    wait_until(lambda: not running(family))


def test_an_address_where_nothing_listens_is_named_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(SetupError, match=f"nothing answers at {address}"):
            connected(ClusterSettings("ray", address=address)).__enter__()


def test_a_port_that_is_not_rays_is_called_so():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        with pytest.raises(SetupError, match=f"no Ray head answers at {address}"):
            connected(ClusterSettings("ray", address=address)).__enter__()


@pytest.fixture
def mock_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", ray := Mock())
    monkeypatch.setattr(connection, "private_node", lambda cores: nullcontext("127.0.0.1:7"))
    return ray


def test_a_ray_that_was_imported_early_is_not_given_an_address_that_it_would_replace_with_an_outward_one(mock_ray):
    with connected(ClusterSettings("ray")):
        host = mock_ray.init.call_args.args[0].removesuffix(":7").strip("[]")
    assert is_loopback(host) and host not in ("127.0.0.1", "::1")


def test_only_what_rays_threads_print_is_kept_from_the_answers(mock_ray, capsys):
    with connected(ClusterSettings("ray")):
        for name in ("ray_listen_error_messages", "another"):
            (thread := threading.Thread(target=print, args=[name], name=name)).start()
            thread.join()
    assert capsys.readouterr().out == "another\n"


def test_a_job_without_a_cluster_never_imports_ray(alone, tmp_path):
    words = [f"model.path={alone.model}", "input.prompt=hello", "sampling.max_tokens=1", f"output.dir={tmp_path}/out"]
    run = subprocess.run([sys.executable, "-X", "importtime", MAIN, *words], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "hydra" in imported
    assert "ray" not in imported


def test_workers_go_on_from_the_tokens_of_a_reused_job(driver, alone):
    settings = {key.replace(".", "__"): value for key, value in (SETTINGS | {"sampling.max_tokens": 5}).items()}
    earlier = alone.run(out=driver.out, **settings).summary
    driver.start("cluster.workers=1", f"output.reuse={driver.out}").ends_with(0)
    assert alone.bytes(driver.out) == alone.bytes()
    assert driver.summary["generated_in_this_run"] == driver.summary["generated_tokens"] - earlier["generated_tokens"]


def test_workers_think_choose_and_call_tools_as_one_process_does(driver, tmp_path):
    jobs, model = Jobs(tmp_path / "thinking"), thinker(tmp_path / "thinker", "opened")
    call = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required", "max_tokens": 400}
    rows = [{"prompt": "hi", "reasoning_tokens": 3} | own for own in ({"choices": ["a", "b"]}, {"stop": "e"}, call)]
    jobs.run(rows, model__path=model, **{key.replace(".", "__"): value for key, value in SETTINGS.items()})
    assert all(result["reasoning"] for result in jobs.results()) and jobs.results()[-1]["tool_calls"]
    driver.start("cluster.workers=1", f"model.path={model}", f"input.path={jobs.input}").ends_with(0)
    assert jobs.bytes(driver.out) == jobs.bytes()
