"""Paddle's import, which takes seconds, put off until a backend needs it."""

import warnings
from functools import cache
from typing import Any


@cache
def import_paddle() -> Any:
    """The `paddle` module, imported without its advice on ccache, and with signals left to Python."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="No ccache found")
        import paddle

    paddle.disable_signal_handler()
    return paddle
