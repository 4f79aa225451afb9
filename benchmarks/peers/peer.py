"""The other engines, seen from outside: each converts a checkpoint once, and runs in a process of its own."""

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from paddlewheel.models.checkpoint import Checkpoint

from ..workloads import Workload
from .install import HOME, LLAMA_SOURCE, PYTHON
from .timing import Job, Run

ROOT = Path(__file__).parents[2]
OFFLINE = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Peer:
    name: str
    package: str
    module: str
    formats: dict[str, tuple[str, ...]]  # the peer's own names for what may stand beside each of our precisions
    converter: Callable[[Path, str, Path], list[str | Path]]  # Python's arguments, from source, format and target

    def version(self) -> str:
        return python(["-c", f"from importlib.metadata import version; print(version({self.package!r}))"]).strip()

    def converted(self, checkpoint: Checkpoint, format: str) -> Path:
        target = HOME / "models" / checkpoint.fingerprint / f"{self.module}-{format}"
        if not target.exists():
            print(f"Converting {checkpoint.name} to {format} for {self.name}", flush=True)
            checkpoint.weight_files()  # downloads them
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # so that half a model is never found
                python(self.converter(checkpoint.folder, format, Path(folder) / "model"))
                (Path(folder) / "model").rename(target)
        return target

    def run(self, model: Path, workload: Workload, threads: int) -> Run:
        job = Job(str(model), workload.prompts, workload.new_tokens, workload.batch, threads)
        printed = python(["-m", f"{__package__}.{self.module}"], json.dumps(asdict(job)))
        return Run(**json.loads(printed.splitlines()[-1]))


def python(arguments: list[str | Path], given: str = "") -> str:
    """What the peers' Python prints."""
    if not LLAMA_SOURCE.exists():  # the last thing to be installed
        raise SystemExit(f"The peers are not in {HOME}. Run: python -m benchmarks.peers.install")
    command = list(map(str, [PYTHON, *arguments]))
    done = subprocess.run(
        command, input=given, capture_output=True, errors="replace", cwd=ROOT, env=os.environ | OFFLINE
    )
    if done.returncode:
        raise SystemExit(f"{done.stderr[-4000:]}\n{shlex.join(command)} failed with status {done.returncode}.")
    return done.stdout


def _to_openvino(source: Path, format: str, target: Path) -> list[str | Path]:
    options = ["--task", "text-generation-with-past", "--weight-format", format]
    return [PYTHON.with_name("optimum-cli"), "export", "openvino", "--model", source, *options, target]


def _to_gguf(source: Path, format: str, target: Path) -> list[str | Path]:
    return [LLAMA_SOURCE / "convert_hf_to_gguf.py", source, "--outtype", format, "--outfile", target]


PEERS = (
    Peer("OpenVINO", "openvino-genai", "openvino", {"bfloat16": ("fp16",), "int8": ("int8",)}, _to_openvino),
    Peer("llama.cpp", "llama-cpp-python", "llamacpp", {"bfloat16": ("bf16", "f16"), "int8": ("q8_0",)}, _to_gguf),
)
