"""`model.tokenizer`: a tokenizer or a chat template that takes the place of a checkpoint's own."""

from pathlib import Path

from ...ops import SetupError
from . import hub
from .fingerprint import fingerprint_of
from .presets import PINNED_REVISIONS
from .stamps import Stamps
from .tokenizer_files import DEFINITION, TEMPLATE, TOKENIZER_FILES, TokenizerFiles


class OtherTokenizer:
    """A folder with some of a tokenizer's files. For a hub name, only those are downloaded."""

    def __init__(self, name: str) -> None:
        folder = Path(name).expanduser()
        if folder.is_file():
            raise SetupError(f"model.tokenizer is {name}, a file. Name a folder with {DEFINITION} or {TEMPLATE} in it.")
        is_local, revision = folder.is_dir(), PINNED_REVISIONS.get(name)
        try:
            folder = folder if is_local else hub.fetch(name, revision, TOKENIZER_FILES)
        except SetupError as error:
            raise SetupError(f"model.tokenizer: {error}") from error
        self.name, self.folder, self.stamps = name, folder.resolve(), Stamps(f"The tokenizer {name}", folder)
        self.stamps.watch(TOKENIZER_FILES if is_local else [hub.branch_file(revision)])
        self.files = [file for file in TOKENIZER_FILES if (self.folder / file).is_file()]
        if not self.files:
            raise SetupError(f"model.tokenizer is {name}, which has neither {DEFINITION} nor a chat template.")

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.name, [self.folder / file for file in self.files])

    def over(self, own: TokenizerFiles, vocab_size: int) -> TokenizerFiles:
        """Its files, with the checkpoint's `own` for what it lacks. Added tokens may lie beyond the model's."""
        files = TokenizerFiles(self.folder, own)
        if DEFINITION in files.contents:
            size = len(files.parsed_definition().section("model").get("vocab") or ())
            if size > vocab_size:
                raise SetupError(
                    f"model.tokenizer is {self.name}, which has {size:,} tokens, and the model has {vocab_size:,}. "
                    "Name the tokenizer that the model was trained with."
                )
        return files
