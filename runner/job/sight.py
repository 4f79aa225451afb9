"""Whether a job's model reads images, which is asked only once a row has one."""

from dataclasses import replace

from loguru import logger

from ...models.checkpoints.checkpoint import Checkpoint
from ...ops import SetupError
from ..settings.input import InputSettings
from ..settings.model import ModelSettings


class Sight:
    """`model` and `checkpoint` leave the vision tower out until `can_see` is asked."""

    def __init__(self, model: ModelSettings, checkpoint: Checkpoint, predates_images: bool = False) -> None:
        """A stored job that `predates_images` goes on without them, as with them it would be another job."""
        self.model, self.checkpoint = model, checkpoint
        self._predates_images, self._has_refused = predates_images, False

    def require_for(self, settings: InputSettings) -> None:
        """Raise SetupError if the settings give every row an image, and the model reads none."""
        if settings.image is not None and self.checkpoint.vision is None:
            self._open()

    def can_see(self) -> bool:
        """A model without a tower still answers the rows that have no image."""
        if self.checkpoint.vision is None and not self._has_refused and (refusal := self._try_to_open()):
            self._has_refused = True
            logger.warning("Rows with images fail. {}", refusal)
        return self.checkpoint.vision is not None

    def _try_to_open(self) -> str | None:
        """Gives the reason for going on without a tower, if there is one."""
        if self._predates_images and self.checkpoint.has_vision_tower:
            return "This job was begun by a release that read none. To read them, choose another output.dir."
        try:
            self._open()
        except SetupError as error:
            if self.checkpoint.has_vision_tower:
                raise
            return str(error)
        return None

    def _open(self) -> None:
        self.checkpoint = self.checkpoint.with_vision(self.model.image_tokens)
        self.model = replace(self.model, sees_images=True)
