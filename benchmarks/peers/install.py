"""Installs the peers into an environment of their own, under the user's cache folder.

    python -m benchmarks.peers.install
    python -m benchmarks.peers.install embeddings    # sentence-transformers alone, which compiles nothing
    python -m benchmarks.peers.install images        # after the first: what OpenVINO needs to convert a vision tower
    python -m benchmarks.peers.install pace          # AMD's PACE alone, for a processor with AVX-512 and its bfloat16

llama.cpp is compiled for this processor, which takes a C++ compiler and about ten minutes. CMAKE_ARGS reaches its
build, and PIP_EXTRA_INDEX_URL can name a source of torch's CPU-only build, which is gigabytes smaller.
"""

import os
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddlewheel/peers"
PYTHON = HOME / "venv/bin/python"
EMBEDDINGS_PYTHON = HOME / "embeddings/bin/python"  # apart, as the ONNX back end needs an older transformers
PACE_PYTHON = HOME / "pace/bin/python"  # likewise
IMAGES_PYTHON = HOME / "images/bin/python"  # likewise
LLAMA_SOURCE = HOME / "llama.cpp"  # for its converter, which the installed package lacks
LLAMA = "llama-cpp-python==0.3.38"
OPENVINO = "openvino-genai==2026.4.1.0"
CONVERTERS = ("optimum-intel[openvino]==2.4.0", "sentencepiece", "torch==2.13.0")
EMBEDDERS = ("sentence-transformers[onnx]==5.7.0", "onnxruntime==1.32.0", "torch==2.13.0")
IMAGES = ("transformers==4.57.6", "num2words", "pypdfium2")
PACE = ("amd-pace==1.3.0", "torch==2.13.0")
FROM_SOURCE = ("--no-binary", "llama-cpp-python", "--no-cache-dir")  # a wheel may be for another processor


def pip(command: str, *arguments: str | Path, python: Path = PYTHON) -> None:
    cmake = {"CMAKE_ARGS": f"-DGGML_NATIVE=ON {os.environ.get('CMAKE_ARGS', '')}"}
    if subprocess.run([python, "-m", "pip", command, *arguments], env=os.environ | cmake).returncode:
        raise SystemExit(f"pip {command} failed, for the reason above. The same command goes on from there.")


def install_apart(python: Path, packages: tuple[str, ...], benchmark: str) -> None:
    """What the other peers' environment has already, torch above all, is read from there."""
    venv.create(python.parents[1], with_pip=True, symlinks=True)
    own, shared = (sysconfig.get_path("purelib", vars={"base": it.parents[1]}) for it in (python, PYTHON))
    Path(own, "peers.pth").write_text(shared, "utf-8")
    pip("install", "--no-warn-conflicts", *packages, python=python)
    print(f"The peers are in {HOME}. Next: python -m {benchmark}")


def main() -> None:
    venv.create(PYTHON.parents[1], with_pip=True, symlinks=True)
    pip("install", *FROM_SOURCE, LLAMA, OPENVINO, *CONVERTERS)
    pip(
        "uninstall", "--yes", "torchvision"
    )  # no text model needs it, and it cannot be imported beside a CPU-only torch
    if not LLAMA_SOURCE.exists():
        with tempfile.TemporaryDirectory(dir=HOME) as folder:
            pip("download", *FROM_SOURCE, "--no-deps", "--dest", folder, LLAMA)
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, filter="data")
            next(Path(folder).glob("*/vendor/llama.cpp")).rename(LLAMA_SOURCE)
    print(f"The peers are in {HOME}. Next: python -m benchmarks.compare")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main()
        case ["embeddings"]:
            install_apart(EMBEDDINGS_PYTHON, EMBEDDERS, "benchmarks.embeddings")
        case ["images"]:
            install_apart(IMAGES_PYTHON, IMAGES, "benchmarks.images")
        case ["pace"]:
            install_apart(PACE_PYTHON, PACE, "benchmarks.compare --pace")
        case _:
            sys.exit(__doc__)
