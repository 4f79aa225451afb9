"""How the config's keys differ from those that stored jobs and sweeps were made with."""

from typing import Any

# Each key that came after the first release, with the value that stands for the jobs stored without it. Resuming fills
# their gaps from it, and a sweep's folder is named as if a key at this value were absent.
ADDED_KEYS: dict[str, Any] = {}
