"""Whether a job's model reads images, which is asked only once a row has one."""

from dataclasses import replace

from loguru import logger

from ...models.checkpoints.checkpoint import Checkpoint
from ...ops import SetupError
from ..settings.input import InputSettings
from ..settings.model import ModelSettings


class Sight:
    """`model` and `checkpoint` leave the vision tower out until `can_see` is asked."""

    def __init__(self, model: ModelSettings, checkpoint: Checkpoint) -> None:
        self.model, self.checkpoint = model, checkpoint
        self._has_refused = False

    def require_for(self, settings: InputSettings) -> None:
        """Raise SetupError if the settings give every row an image, and the model reads none."""
        if settings.image is not None and self.checkpoint.vision is None:
            self._open()

    def can_see(self) -> bool:
        """A model without a tower still answers the rows that have no image."""
        if self.checkpoint.vision is None and not self._has_refused:
            try:
                self._open()
            except SetupError as error:
                if self.checkpoint.has_vision_tower:
                    raise
                self._has_refused = True
                logger.warning("Rows with images fail. {}", error)
        return self.checkpoint.vision is not None

    def _open(self) -> None:
        self.checkpoint = self.checkpoint.with_vision(self.model.image_tokens)
        self.model = replace(self.model, sees_images=True)
