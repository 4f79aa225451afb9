"""Paddle's import, which takes seconds, put off until a backend needs it."""

import logging
import signal
import threading
import warnings
from functools import cache
from typing import Any


@cache
def import_paddle() -> Any:
    """The `paddle` module, imported without its advice on ccache, and with signals and logging left as they were."""
    level, handlers = logging.root.level, list(logging.root.handlers)
    on_termination = signal.getsignal(signal.SIGTERM)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="No ccache found")
        import paddle

    logging.root.setLevel(level)  # or every library's INFO lines would reach the screen
    logging.root.handlers[:] = handlers
    paddle.disable_signal_handler()  # leaves the system's default, not the handler that Paddle replaced
    if on_termination is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_termination)
    return paddle
