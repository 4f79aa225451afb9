"""The engine that jobs borrow. It opens the device and loads the model only when a job first needs them."""

import gc
from contextlib import ExitStack
from dataclasses import replace

from ...models.checkpoints.checkpoint import Checkpoint
from ...ops import Backend
from ..cluster.launch import Launch
from ..engine.protocol import Engine


class LazyEngine:
    def __init__(self, launch: Launch, resources: ExitStack) -> None:
        """Workers on Ray live until `resources` is closed, which is also how an engine is let go."""
        self.loaded: Engine | None = None  # None until `load`
        self._launch, self._resources = launch, resources
        self._backend: Backend | None = None

    @property
    def is_local(self) -> bool:
        """Whether the model runs in this process, and not on Ray."""
        return self._launch.cluster.kind == "none"

    def see_images(self) -> None:
        """Have the model load with its vision tower. One that an earlier job has loaded without is let go."""
        if self._launch.model.sees_images:
            return
        self._launch = replace(self._launch, model=replace(self._launch.model, sees_images=True))
        if self.loaded is not None:
            self.loaded = self._backend = None
            self._resources.close()
            gc.collect()

    def check(self, checkpoint: Checkpoint) -> None:
        """Raise SetupError for whatever can be refused before any weight loads."""
        self._launch.check(checkpoint)

    @property
    def isa(self) -> str | None:
        """The CPU's instruction set, once the device is open. Workers on Ray may have several."""
        return self.loaded.isa if self.loaded is not None else self._backend.info.isa if self._backend else None

    def pass_over_amx(self) -> None:
        """Keep `device.isa=auto` from choosing AMX, if the device is not open yet."""
        if self._backend is None and self.loaded is None:
            self._launch = self._launch.without_amx()

    def arithmetic(self) -> tuple[str, bool]:
        """The backend's name, and whether it is exact. This loads no weights, except on Ray: only a worker can tell."""
        if self.loaded is not None or not self.is_local:
            engine = self.load()
            return engine.backend_name, engine.exact
        self._backend = self._backend or self._launch.device.open()
        return self._backend.name, self._backend.exact

    def load(self) -> Engine:
        if self.loaded is not None:
            return self.loaded
        if self.is_local:
            self.loaded = self._launch.runner(self._backend)
        else:
            from ..cluster.connection import ray_engine

            self.loaded = self._resources.enter_context(ray_engine(self._launch))
        return self.loaded
