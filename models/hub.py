"""Files of a model on the Hugging Face hub. What is in the cache is used without asking the network."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ..ops import SetupError
from .presets import preset


def fetch(name: str, revision: str | None, files: Sequence[str], suffices: Callable[[Path], bool]) -> Path:
    """The folder, named after its commit, that holds those of `files` that the model has.

    A cached folder will do if it is known to lack none of the files. Where that is not known, it must `suffice`.
    """
    if section := preset(name):
        raise SetupError(f"{name!r} is a preset, as in model={name}. Where a path is wanted, use {section['path']}.")

    # These are slow to import, and a local folder needs neither.
    from huggingface_hub import errors, snapshot_download
    from loguru import logger

    def snapshot(cached: bool) -> Path:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files), local_files_only=cached))

    try:
        with suppress(FileNotFoundError):
            folder = snapshot(cached=True)
            if _is_listed(folder) or suffices(folder):
                return folder
        logger.info("Fetching files of {} from the hub", name)
        return snapshot(cached=False)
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


def _is_listed(snapshot: Path) -> bool:
    """Whether the cache has the commit's list of files. The library then refuses a snapshot that lacks a wanted one."""
    return (snapshot.parents[1] / "trees" / f"{snapshot.name}.json").is_file()
