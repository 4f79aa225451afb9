"""The command line, through the checkout's main.py."""

import json
import os
import pickle
import pty
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import hydra
import pytest
import yaml
from omegaconf import OmegaConf

import paddlewheel
from paddlewheel.runner.command.targets import device_of, target_of
from paddlewheel.runner.engine.runner import Runner
from paddlewheel.runner.job.outcome import Outcome, Status
from paddlewheel.runner.settings.config import KEYS, JobConfig, build
from paddlewheel.runner.steps import dispatch
from paddlewheel.runner.sweep import process
from tests.jobs import MAIN, read_lines, write_rows

CONF = MAIN.with_name("conf")


@pytest.fixture
def launched(monkeypatch):
    """What `main` hands to the job, which does not run."""
    calls = []
    monkeypatch.setattr(dispatch, "run_config", lambda *arguments: calls.append(arguments) or Outcome(Status.DONE))
    return calls


def test_with_no_input_the_example_prompts_are_answered_on_standard_output(main):
    status, shown, log = main()
    (folder,) = Path("outputs").iterdir()
    results = read_lines(folder / "results.jsonl")
    assert (status, len(results)) == (0, 4)
    assert all(result["text"] in shown for result in results)
    assert "> Which river" in shown
    assert f"{folder}/results.jsonl" in log
    assert "model.path=model" in yaml.safe_load((folder / ".hydra" / "overrides.yaml").read_text())


@pytest.mark.slow
def test_one_prompt_prints_only_its_answer_and_runs_never_share_a_dated_folder(main):
    for _ in range(2):
        assert main("input.prompt=hi", "sampling.regex=yes", "logging=quiet") == (0, "yes\n", "")
    assert len(list(Path("outputs").iterdir())) == 2


@pytest.mark.slow
def test_failed_rows_give_status_3(main):
    write_rows(Path("rows.jsonl"), [{"prompt": "hi"}, "{"])
    assert main("input.path=rows.jsonl")[0] == 3


def test_an_interrupted_job_prints_a_command_that_resumes_it(main, monkeypatch):
    step, finished = Runner.step, []

    def step_until_the_first_row_is_done(runner):
        results = step(runner)
        finished.extend(results)
        if len(finished) == 2:  # the first is the warm-up's
            signal.raise_signal(signal.SIGTERM)
        return results

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "step", step_until_the_first_row_is_done)
        arguments = ["input.path=rows.jsonl", 'output.dir="my ölder, job"', "scheduler.max_batch_size=1"]
        status, _, log = main(*arguments, "output.overwrite=true")
    assert status == 130
    python, script, *again = shlex.split(log.splitlines()[-1])
    assert (python, script, main(*again, tiny=False)[0]) == ("python", str(MAIN), 0)
    assert json.loads(Path("my ölder, job/summary.json").read_text())["resumed"] == 1


@pytest.mark.slow
def test_a_refused_run_leaves_the_record_of_the_command_that_made_the_folder(main):
    assert main("input.path=rows.jsonl", "output.dir=out")[0] == 0
    assert main("input.path=rows.jsonl", "output.dir=out", "sampling.seed=5")[0] == 2
    assert "seed" not in Path("out/.hydra/overrides.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "cure"),
    [
        ("+sampling.temprature=1", "Did you mean sampling.temperature?"),
        ("temperature=1", "Did you mean sampling.temperature?"),
        ("+device.thread=1", "Did you mean device.threads?"),
        ("temprature=1", "Did you mean sampling.temperature?"),
        ("path=x", "Did you mean input.path or model.path?"),
        ("model=llama", "smollm2-360m"),
        ("model.path=smollm2-135m", "use HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("speculation=null", "Choose from cascade, draft, heads, maxgram, none, suffix"),
        ("prefill=256", "Choose from chunked, whole"),
        ("cache=false", "block_size, num_blocks, block_ratio, prefix"),
        ("model.path=./absent", "absent"),
        ("input.path=absent.csv", "No such file"),
        ("output.dir=rows.jsonl", "Choose another output.dir"),
        ("output.format=xlsx", "jsonl, csv, parquet"),
        ("sampling.max_tokens=many", "a whole number"),
        ("speculation.vocabulary=1000", "It was removed"),
        ("+speculation.vocabulary=1000", "It was removed"),
        ("sampling.top_p=2", "from 0 to 1"),
        ("sampling.json_schema=absent.json", "the path of a file"),
        pytest.param("sampling.json_schema='" + '{"a":' * 2000 + "'", "the limit of 100", id="deep schema"),
        ("input.prompt=1.10", """'input.prompt="1.10"'"""),
        ("input.prompt=Hello, you", "quotes inside the shell's"),
        ('input.prompt="a ${b}"', "needs a backslash"),
    ],
)
def test_a_mistake_gets_a_few_plain_lines_and_status_2(main, argument, cure):
    status, shown, log = main(argument)
    assert (status, shown) == (2, "")
    assert cure in log
    assert len(log.splitlines()) <= 4
    assert not list(Path("outputs").glob("*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slip", "right"),
    [
        ("model=owner/name", "model.path=owner/name"),
        ("model=model", "model.path=model"),
        ("+model=smollm2-135m", "model=smollm2-135m"),
        ("output=out", "output.dir=out"),
        ("-m output=out sampling.seed=1,2", "output.dir=out"),
        ("output.path=out", "output.dir=out"),
        ("+output.path=out", "output.dir=out"),
        ("input=rows.jsonl", "input.path=rows.jsonl"),
        ("rows.jsonl", "input.path=rows.jsonl"),
        ("input.template_args.x=1", "+input.template_args.x=1"),
        ("input.template_args={x:1}", "+input.template_args={x:1}"),
        ("experiment=chunks", "+experiment=chunks"),
        ("logging=DEBUG", "logging.level=DEBUG"),
        ("batch_size=4", "scheduler.max_batch_size=4"),
        ("--max-tokens 3", "sampling.max_tokens=3"),
        ("--model=smollm2-135m", "model=smollm2-135m"),
        ("--dry-run", "dry_run=true"),
    ],
)
def test_a_slip_gets_its_right_spelling_and_that_composes(main, slip, right):
    status, _, log = main(*slip.split(), tiny=False)
    (advised,) = shlex.split(re.fullmatch(r"Error: .* Did you mean (.*)\?\n", log)[1])
    assert (status in (1, 2), advised) == (True, right)
    assert main(right, "--cfg", "job", tiny=False)[0] == 0


@pytest.mark.slow
def test_a_spelling_that_a_users_own_config_allows_is_no_slip(main, launched):
    Path("a=b/output").mkdir(parents=True)
    Path("a=b/output/out.yaml").write_text("dir: mine")
    Path("a=b/job.yaml").write_text("defaults: [config, {output: null}, _self_]")
    own = ("--config-dir", "a=b", "output=out", "-cn", "job")
    assert (main(*own)[0], launched[0][0].output.dir) == (0, "mine")
    assert "Did you mean sampling.seed?" in main(*own, "seed=1")[2]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["-m"], ["--multi"], ["--cfg", "job"], ["--info"], ["-c", "job", "--resolve"]])
def test_flags_work_anywhere_among_the_overrides(main, monkeypatch, flags):
    seeds = []
    monkeypatch.setattr(process, "run_apart", lambda config, *_: seeds.append(config.sampling.seed) or Outcome(0))
    before, after = ["output.dir=out"], ["sampling.seed=1,2" if "m" in flags[0] else "sampling.seed=31"]
    status, shown, _ = main(*before, *flags, *after)
    assert (status, seeds == [1, 2] or "seed: 31" in shown) == (0, True)


def test_the_version_is_our_own(main):
    assert main("--version") == (0, f"paddlewheel {paddlewheel.__version__}\n", "")


@pytest.mark.slow
def test_help_gives_every_key_with_its_value_and_comment_and_every_choice(main):
    status, shown, _ = main("--help", "model=qwen3-0.6b", "sampling.top_k=7", "input.system=$5", tiny=False)
    text = " ".join(shown.split())
    assert status == 0
    assert "sampling.top_k=7 sample among" in text
    assert "input.system=$5 a system turn" in text
    assert "model.path=Qwen/Qwen3-0.6B a hub name" in text
    own = (CONF / "config.yaml").read_text().partition("\nhydra:")[0]
    bases = ["device/auto", "model/smollm2-360m", "speculation/none", "prefill/chunked", "logging/default"]
    for source in (own, *((CONF / f"{name}.yaml").read_text() for name in (*bases, "cluster/none"))):
        for key, comment in re.findall(r"^ *(\w+): .*? # (.*)", source, re.MULTILINE):
            assert re.search(rf"[. ]{key}=\S+ {re.escape(comment)}", text), key
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        sections = OmegaConf.to_container(hydra.compose("config"))
    for name in sections.keys() - {"dry_run"}:
        for key in sections[name].keys() - {"_target_", "_convert_"}:
            assert re.search(rf"^[ *~] {name}\.{key}\S*=\S+\s\s\s*\S", shown, re.MULTILINE), key
    for file in CONF.glob("*/*.yaml"):
        assert re.search(rf"^{file.parent.name}:.* {file.stem}(,|$)", shown, re.MULTILINE)


def test_help_starts_with_what_a_new_user_needs_and_marks_the_keys_that_change_answers(main):
    lines = main("--help", tiny=False)[1].splitlines()
    first_screen = set(re.findall(r"^  ([\w.]+)=", "\n".join(lines[:24]), re.MULTILINE))
    needed = {"input.path", "output.dir", "model", "sampling.max_tokens", "sampling.temperature"}
    assert needed <= first_screen <= {*KEYS, "model"}
    assert max(map(len, lines[:24])) <= 80
    marks = {line[2:].partition("=")[0]: line[0] for line in lines[24:] if line}
    keys = ("sampling.seed", "cache.dtype", "device.kind", "device.isa", "output.dir")
    assert "".join(marks[key] for key in keys) == "**~  "


def run_alone(arguments, **streams):
    """In a process of its own, whose output is buffered as a user's is."""
    command = [sys.executable, str(MAIN), "model.path=model", "device=cpu", "device.threads=1", "logging=quiet"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    streams = {"stderr": subprocess.PIPE} | streams
    return subprocess.run([*command, *arguments.split()], env=environment, text=True, check=False, **streams)


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["--help", "--cfg job", "dry_run=true output.dir=out"])
def test_a_closed_standard_output_gives_a_quiet_end(main, closed_pipe, arguments):
    done = run_alone(arguments, stdout=closed_pipe)
    assert (done.returncode in (0, 141), done.stderr) == (True, "")


@pytest.mark.slow
def test_a_sweep_that_nobody_reads_still_saves_its_results_and_its_table(main, closed_pipe):
    arguments = "-m input.prompt=hi sampling.max_tokens=2 output.dir=out logging.level=INFO"
    assert run_alone(arguments, stdout=closed_pipe, stderr=closed_pipe).returncode == 0
    assert (len(list(Path("out").glob("*/results.jsonl"))), Path("out/sweep.html").exists()) == (1, True)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_standard_output_is_not_blamed_on_the_folder(main):
    with Path("/dev/full").open("w") as full:
        done = run_alone("dry_run=true output.dir=out", stdout=full)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Standard output cannot be written" in done.stderr


@pytest.mark.slow
def test_control_characters_are_spelled_out_in_a_dry_run_a_jobs_log_and_a_mistake(main):
    rows = [{"prompt": "\x1b[31mred\r\x07"}, {"id": "a\x9b", "prompt": "hi", "regex": "(\x1b[31mred"}]
    write_rows(Path("rows.jsonl"), rows)
    dry, real = (main("input.path=rows.jsonl", "output.dir=out", f"dry_run={it}") for it in ("true", "false"))
    texts = [dry[1], real[2], Path("out/job.log").read_bytes().decode(), main("model='\x1b[31mred'")[2]]
    assert r"\x1b[31mred\r\x07" in texts[0]
    for text in texts:
        assert "[31mred" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.slow
def test_an_answer_keeps_its_control_characters_unless_it_goes_to_a_terminal(main, monkeypatch):
    arguments = ("input.prompt=hi", r"sampling.regex='\x1b\[31mred'", "sampling.max_tokens=12", "output.dir=out")
    assert main(*arguments)[1] == "\x1b[31mred\n"
    screen, line = pty.openpty()
    with os.fdopen(screen, "rb", 0) as screen, os.fdopen(line, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        main(*arguments)
        assert screen.readline() == b"\\x1b[31mred\r\n"


def test_the_quoting_that_a_parse_error_shows_works(main, launched):
    status, _, log = main("input.prompt=Zoë!")
    assert status == 1
    (quoted,) = shlex.split(next(line for line in log.splitlines() if line.startswith("  '")))
    assert main(quoted)[0] == 0
    assert launched[0][0].input.prompt == "Hello, Zoë! What is ${x}?"


def test_a_path_may_start_with_a_tilde_and_quoted_text_keeps_its_own(main, launched, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    main("model.path=~/My Models/a.gguf", "model.adapters={a:~/a,b:~/b}", 'input.prompt="Is PATH=~/bin right?"')
    config = launched[0][0]
    assert (config.model.path, config.model.adapters["b"]) == ("/home/me/My Models/a.gguf", "/home/me/b")
    assert config.input.prompt == "Is PATH=~/bin right?"


def test_a_typed_backslash_n_is_a_line_break(main, launched):
    main(r'sampling.stop=["\n","\t","\\n"]', r'input.template="{q}\n\times"', r'sampling.regex="\n\d"')
    config = launched[0][0]
    assert config.sampling.stop == ["\n", "\t", r"\n"]
    assert (config.input.template, config.sampling.regex) == ("{q}\n\\times", r"\n\d")


@pytest.mark.slow
def test_a_schema_may_be_a_file_and_the_launch_can_be_sent_to_another_process(main, launched):
    Path("schema.json").write_text('\ufeff{"type": "integer", "$comment": "${not.interpolated}"}', "utf-8")
    main("sampling.json_schema=schema.json", "+input.template_args.enable_thinking=false")
    config, launch = pickle.loads(pickle.dumps(launched[0][:2]))
    assert config.sampling.json_schema == {"type": "integer", "$comment": "${not.interpolated}"}
    assert config.input.template_args == {"enable_thinking": False}
    assert isinstance(launch.runner(), Runner)


@pytest.mark.slow
@pytest.mark.parametrize(("argument", "status"), [("+sampling.temprature=1", 2), ("--help", 0), ("--version", 0)])
def test_help_and_config_errors_import_nothing_heavy(main, argument, status):
    command = [sys.executable, "-X", "importtime", str(MAIN), argument]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "hydra" in imported) == (status, True)
    assert imported.isdisjoint({"paddle", "pyarrow", "rich", "huggingface_hub", "llguidance", "ml_dtypes", "jinja2"})


@pytest.mark.slow
def test_every_shipped_choice_composes_with_its_groups_keys_and_is_valid():
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        default = OmegaConf.to_container(hydra.compose("config"))
        choices = {group.name: sorted(group.glob("*.yaml")) for group in CONF.iterdir() if group.name in default}
        for files in zip_longest(*choices.values()):  # one choice of each group at a time
            chosen = [f"{file.parent.name}={file.stem}" for file in files if file]
            name, overrides = ("config", chosen) if len(chosen) > 1 else (chosen[0].replace("=", "/"), [])
            values = default | OmegaConf.to_container(hydra.compose(name, overrides), resolve=True)
            assert all(values[group].keys() == default[group].keys() for group in choices), chosen
            device_of(values.pop("device"))
            target_of(values.pop("speculation"), "speculation")()
            target_of(values.pop("runner"), "runner")
            build(JobConfig, values)


def test_a_users_own_device_target_gets_just_its_keys_with_the_values_that_the_job_chose():
    device = device_of({"_target_": "paddlewheel.ops.cpu.CpuBackend", "threads": 1, "isa": "auto"})
    assert replace(device, isa="generic").open().info.isa == "generic"


def test_every_key_in_the_config_file_has_a_comment():
    text = (CONF / "config.yaml").read_text()
    settings = text[text.index("\ninput:") : text.index("\nhydra:")].splitlines()
    assert [line for line in settings if ": " in line and " # " not in line] == []
