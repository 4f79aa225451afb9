"""Files of a model on the Hugging Face hub. What is in the cache is used without asking the network."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...ops import SetupError
from .presets import preset


def fetch(name: str, revision: str | None, files: Sequence[str]) -> Path:
    """The folder, named after its commit, that holds those of `files` that the model has.

    Other programs cache only the files that they need. So one that is not cached counts as absent only if the hub
    has said so, and otherwise the hub is asked.
    """
    if section := preset(name):
        raise SetupError(f"{name!r} is a preset, as in model={name}. Where a path is wanted, use {section['path']}.")
    folder = _snapshot(name, revision, files)
    if unknown := _maybe_missing(folder, files):
        raise SetupError(
            f"{name} is cached in part, and the hub cannot be reached to ask whether it has {', '.join(unknown)}. "
            f"Run once with the network, and logged in if it is gated. If nothing is missing, name its folder: {folder}"
        )
    return folder


def list_files(name: str, revision: str | None) -> tuple[str, list[str]]:
    """A revision's commit, and all its files. Without the network, they may be only those that are cached."""
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
        if _tree(folder).is_file():
            return folder.name, known_files(folder)
    folder = _snapshot(name, revision, [".gitattributes"])  # every repository has it, and the list comes with it
    return folder.name, known_files(folder)


def known_files(snapshot: Path) -> list[str]:
    """The files of a snapshot's commit, whether they are downloaded or not, as far as the cache knows them."""
    from huggingface_hub import get_cached_repo_tree

    if not _tree(snapshot).is_file():
        return [str(file.relative_to(snapshot)) for file in snapshot.rglob("*") if file.is_file()]
    name = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
    return [file.path for file in get_cached_repo_tree(name, revision=snapshot.name, cache_dir=snapshot.parents[2])]


def branch_file(revision: str | None) -> str:
    """The cache's record of a branch's commit, relative to a snapshot's folder. Another program may update it."""
    return f"../../refs/{revision or 'main'}"


def _snapshot(name: str, revision: str | None, files: Sequence[str]) -> Path:
    """Download what is not cached. A partly cached commit is completed, since a newer one would be another model."""
    # These are slow to import, and a local folder needs neither.
    from huggingface_hub import errors, snapshot_download
    from loguru import logger

    def snapshot(at: str | None, cached: bool) -> Path:
        return Path(snapshot_download(name, revision=at, allow_patterns=list(files), local_files_only=cached))

    try:
        try:
            folder = snapshot(revision, cached=True)
            if not _maybe_missing(folder, files):
                return folder
            wanted: str | None = folder.name
        except errors.IncompleteSnapshotError as error:
            wanted = Path(error.snapshot_path).name
        except FileNotFoundError:
            wanted = revision
        logger.info("Fetching files of {} from the hub", name)
        return snapshot(wanted, cached=False)
    except errors.HFValidationError as error:
        raise SetupError(f"{name!r} is neither a folder nor a hub name such as owner/model. Check the path.") from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{name} has no revision {revision!r}. Check model.revision.") from error
    except errors.GatedRepoError as error:
        raise SetupError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise SetupError(
            f"{name!r} is neither a folder nor a model on the hub. "
            "Check the spelling, or run `hf auth login` if it is private."
        ) from error
    except Exception as error:  # the HTTP client's errors share no base class with the hub's, or with OSError
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SetupError(
            f"{name!r} is not a folder, is not wholly cached at revision {revision or 'main'}, and could not be "
            f"downloaded ({cause}). Check the name, the revision, the network and the free disk space."
        ) from error


def _maybe_missing(snapshot: Path, files: Sequence[str]) -> list[str]:
    """The files that are not cached, and that the hub has not called absent.

    Where the cache has the commit's list of files, the library itself refuses a snapshot that lacks a wanted one.
    """
    if _tree(snapshot).is_file():
        return []
    places = (snapshot, snapshot.parents[1] / ".no_exist" / snapshot.name)
    return [file for file in files if not any((place / file).is_file() for place in places)]


def _tree(snapshot: Path) -> Path:
    """Where the cache keeps a commit's list of files."""
    return snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
