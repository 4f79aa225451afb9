"""Finds the files of one GGUF model: by the path of any of its parts, or by `owner/name:TAG` on the hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ....ops import SetupError
from .. import hub

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_ON_HUB = re.compile(r"(?:hf\.co/)?([\w.-]+/[\w.-]+):(.+)")  # Ollama's commands have that prefix
# Files that are published beside a model. With a type such as Q4_K_M, "imatrix" only says how a model was quantized.
_NO_MODEL = re.compile(r"mmproj|^(mtp|eagle3|dflash|dspark)-|^(?!.*q\d).*imatrix", re.IGNORECASE)


class Files(NamedTuple):
    folder: Path
    names: list[str]  # of the parts, in order
    commit: str | None = None


def is_gguf(name: str) -> bool:
    """Whether this names a file of any kind, as other programs keep GGUF under names of their own, or a hub's tag."""
    path = Path(name).expanduser()
    return not path.is_dir() and (path.is_file() or bool(_ON_HUB.fullmatch(name)) or name.lower().endswith(".gguf"))


def find_files(name: str, revision: str | None) -> Files:
    """Files on the hub are downloaded now, since the configuration and the tokenizer are inside them."""
    path = Path(name).expanduser()
    if path.is_file():
        files = Files(path.parent, _parts(path.name))
    elif on_hub := _ON_HUB.fullmatch(name):
        repository, tag = on_hub.groups()
        commit, listed = hub.list_files(repository, revision)
        names = _parts(_tagged(repository, tag, listed))
        files = Files(hub.fetch(repository, commit, names), names, commit)
    else:
        raise SetupError(f"There is no file {name}. Check the path. A file on the hub is named as owner/model:Q4_K_M.")
    if missing := [part for part in files.names if not (files.folder / part).is_file()]:
        raise SetupError(f"{name} is split into {len(files.names)} files, and {missing[0]} is not among them.")
    return files


def models_among(files: Sequence[str]) -> list[str]:
    """The GGUF models in a list of files, each by its first part."""
    found = (file for file in files if file.endswith(".gguf") and not _NO_MODEL.search(Path(file).name))
    return sorted({_parts(file)[0] for file in found})


def _parts(file: str) -> list[str]:
    if not (part := _PART.search(file)) or not int(part[2]):
        return [file]
    return [f"{file[: part.start()]}-{number:05}-of-{part[2]}.gguf" for number in range(1, int(part[2]) + 1)]


def _tagged(repository: str, tag: str, files: Sequence[str]) -> str:
    """The model that has the tag as a whole word of its path, in any case. So F16 does not name a BF16 file.

    Of `name-Q4_K_M` and `name-UD-Q4_K_M`, the tag Q4_K_M names the first, since the other has a tag of its own.
    Of a model that is published both whole and split, it names the whole file.
    """
    named = [file for file in files if file.endswith(".gguf") and tag in (file, Path(file).name)]
    if len(named) == 1:
        return named[0]
    models = models_among(files)
    found = [file for file in models if re.search(rf"(^|[-._/]){re.escape(tag)}([-.]|$)", file, re.IGNORECASE)]
    found = [file for file in found if not (_PART.search(file) and _PART.sub(".gguf", file) in found)]
    words = {file: set(re.split(r"[-./]", _PART.sub(".gguf", file))) for file in found}
    plainest = [file for file in found if all(words[file] < words[other] for other in found if other != file)]
    if plainest:
        return plainest[0]
    if found:
        raise SetupError(f"{repository}:{tag} could be {' or '.join(found)}. Put the file's name after the colon.")
    if not models:
        raise SetupError(f"{repository} has no GGUF model. For a checkpoint in safetensors, leave out :{tag}.")
    raise SetupError(f"{repository} has no model of the type {tag}. It has: {', '.join(models)}.")
