"""The command line, through the checkout's main.py."""

import json
import pickle
import shlex
import signal
import subprocess
import sys
from dataclasses import MISSING, fields
from pathlib import Path
from typing import get_type_hints

import hydra
import pytest
import yaml
from omegaconf import OmegaConf

from paddlewheel.runner.command.command_line import target_of
from paddlewheel.runner.engine.runner import Runner
from paddlewheel.runner.job import job
from paddlewheel.runner.job.config import JobConfig, build
from paddlewheel.runner.job.outcome import Outcome, Status
from tests.jobs import MAIN, read_lines, write_rows

CONF = MAIN.with_name("conf")


@pytest.fixture
def launched(monkeypatch):
    """What `main` hands to the job, which does not run."""
    calls = []
    monkeypatch.setattr(job, "run_job", lambda *arguments: calls.append(arguments) or Outcome(Status.DONE))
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


def test_one_prompt_prints_only_its_answer_and_runs_never_share_a_dated_folder(main):
    for _ in range(2):
        assert main("input.prompt=hi", "sampling.choices=[yes]", "logging=quiet") == (0, "yes\n", "")
    assert len(list(Path("outputs").iterdir())) == 2


def test_failed_rows_give_status_3(main):
    write_rows(Path("rows.jsonl"), [{"prompt": "hi"}, "{"])
    assert main("input.path=rows.jsonl")[0] == 3


def test_an_interrupted_job_prints_a_command_that_resumes_it(main, monkeypatch):
    step = Runner.step

    def step_until_the_first_row_is_done(runner):
        results = step(runner)
        if any(result.id == "r0" for result in results):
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


def test_a_refused_run_leaves_the_record_of_the_command_that_made_the_folder(main):
    assert main("input.path=rows.jsonl", "output.dir=out")[0] == 0
    assert main("input.path=rows.jsonl", "output.dir=out", "sampling.seed=5")[0] == 2
    assert "seed" not in Path("out/.hydra/overrides.yaml").read_text()


@pytest.mark.parametrize(
    ("argument", "cure"),
    [
        ("+sampling.temprature=1", "Did you mean sampling.temperature?"),
        ("temperature=1", "Did you mean sampling.temperature?"),
        ("+device.thread=1", "Did you mean device.threads?"),
        ("model=llama", "smollm2-360m"),
        ("model.path=./absent", "absent"),
        ("input.path=absent.csv", "No such file"),
        ("output.dir=rows.jsonl", "Choose another output.dir"),
        ("output.format=xlsx", "jsonl, csv, parquet"),
        ("sampling.max_tokens=many", "a whole number"),
        ("sampling.top_p=2", "from 0 to 1"),
        ("sampling.json_schema=absent.json", "the path of a file"),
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


def test_the_quoting_that_a_parse_error_shows_works(main, launched):
    status, _, log = main("input.prompt=Zoë!")
    assert status == 1
    (quoted,) = shlex.split(next(line for line in log.splitlines() if line.startswith("  '")))
    assert main(quoted)[0] == 0
    assert launched[0][0].input.prompt == "Hello, Zoë! What is ${x}?"


def test_a_typed_backslash_n_is_a_line_break(main, launched):
    main(r'sampling.stop=["\n","\t","\\n"]', r'input.template="{q}\n\times"', r'sampling.regex="\n\d"')
    config = launched[0][0]
    assert config.sampling.stop == ["\n", "\t", r"\n"]
    assert (config.input.template, config.sampling.regex) == ("{q}\n\\times", r"\n\d")


def test_a_schema_may_be_a_file_and_the_launch_can_be_sent_to_another_process(main, launched):
    Path("schema.json").write_text('\ufeff{"type": "integer", "$comment": "${not.interpolated}"}', "utf-8")
    main("sampling.json_schema=schema.json", "+input.template_args.enable_thinking=false")
    launch = pickle.loads(pickle.dumps(launched[0][1]))
    assert launch.config.sampling.json_schema == {"type": "integer", "$comment": "${not.interpolated}"}
    assert launch.config.input.template_args == {"enable_thinking": False}
    assert isinstance(launch.runner(), Runner)


def test_help_and_config_errors_import_nothing_heavy(main):
    command = [sys.executable, "-X", "importtime", str(MAIN), "+sampling.temprature=1"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "hydra" in imported) == (2, True)
    assert imported.isdisjoint({"paddle", "pyarrow", "rich", "huggingface_hub", "llguidance", "ml_dtypes", "jinja2"})


def test_every_shipped_choice_composes_with_its_groups_keys_and_is_valid():
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        default = OmegaConf.to_container(hydra.compose("config"))
        for file in sorted(CONF.glob("*/*.yaml")):
            group = file.parent.name
            if group not in default:
                continue
            values = OmegaConf.to_container(hydra.compose("config", [f"{group}={file.stem}"]), resolve=True)
            assert values[group].keys() == default[group].keys(), file
            targets = {name: target_of(values.pop(name), name) for name in ("device", "speculation", "runner")}
            targets["speculation"]()
            build(JobConfig, values)


def test_the_config_file_has_the_schemas_keys_and_defaults_each_with_a_comment():
    text = (CONF / "config.yaml").read_text()
    written = yaml.safe_load(text)
    for name in ("input", "sampling", "output", "scheduler", "cache"):
        keys = fields(get_type_hints(JobConfig)[name])
        assert written[name] == {
            key.name: key.default_factory() if key.default is MISSING else key.default for key in keys
        }
    settings = text[text.index("\ninput:") : text.index("\nhydra:")].splitlines()
    assert [line for line in settings if ": " in line and " # " not in line] == []
