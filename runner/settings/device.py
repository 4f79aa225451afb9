"""The `device` section of the config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ...ops import Backend
from ...ops.devices import BUCKETS, open_device
from .keys import Affects, Section, key, not_a_key


@dataclass
class DeviceSettings(Section):
    """The arguments of `open_device`, which checks what only a device can tell, such as its kinds and places."""

    NAME = "device"

    kind: str = key("auto", Affects.ROUNDING)
    threads: int | None = key(None, Affects.SPEED, low=1, null="for all the cores")
    isa: str = key("auto", Affects.SPEED)  # but for AMX, which is a backend of its own
    place: str | None = key(None, Affects.ROUNDING)
    memory_gib: float | None = key(None, Affects.SPEED)
    pad: bool | None = key(None, Affects.SPEED)
    buckets: Mapping[str, Sequence[int]] | None = key(BUCKETS, Affects.SPEED)
    parallel: int = key(1, Affects.SPEED, low=1, absent_means=1)
    tune: bool = key(False, Affects.SPEED, absent_means=False)

    # What stands in for `open_device`, if anything.
    own_target: "Callable[[DeviceSettings], Backend] | None" = not_a_key(default=None)  # a user's `_target_`
    backend: Backend | None = not_a_key(default=None)  # one that Python code has opened, so that no key counts

    def open(self) -> Backend:
        if self.backend is not None:
            return self.backend
        return self.own_target(self) if self.own_target else open_device(**self.values())
