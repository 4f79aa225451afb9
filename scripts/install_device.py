"""`paddlewheel-install`, run from the checkout, where it works before paddlewheel itself is installed."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[1] / "ops" / "install.py"), run_name="__main__")
