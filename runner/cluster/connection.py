"""Connects this process to a Ray cluster, which it first starts if no address is given."""

import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING
from unittest.mock import patch

from ...ops import SetupError
from ...ops.host import usable_cores
from .node import private_node
from .settings import ClusterSettings

if TYPE_CHECKING:
    from ..job.launch import Launch
    from .pool import Pool

_CONNECT_SECONDS = 10


@contextmanager
def pool(launch: "Launch") -> Iterator["Pool"]:
    """Ray ends the actors of a driver that has left, so leaving the cluster is all the cleaning up there is."""
    if find_spec("ray") is None:
        raise SetupError("cluster=ray needs Ray, which is not installed. Run: pip install 'paddlewheel[ray]'")
    with connected(launch.config.cluster):
        from .pool import Pool

        yield Pool(launch)


@contextmanager
def connected(settings: ClusterSettings) -> Iterator[None]:
    with ExitStack() as stack:
        if settings.head:
            _knock(*settings.head)
        address = settings.address or stack.enter_context(private_node(usable_cores()))

        import ray  # only now, as it reads the private node's token when it loads
        from ray._private import ray_constants

        if address.startswith(("127.", "localhost:", "[::1]:")):  # or Ray would swap in this machine's outward address
            stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Under `uv run`, Ray would upload the working directory and install its packages anew for each worker.
        stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        stack.callback(ray.shutdown)
        try:
            with _own_signals():
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            raise SetupError(
                f"The Ray cluster at {address} cannot be joined: {str(error.__cause__ or error).strip()}\n"
                "Run the job on one of its nodes, with its versions of Ray and Python, and its token."
            ) from None
        yield


def _knock(host: str, port: int) -> None:
    """Ray would go on trying for minutes."""
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise SetupError(
            f"cluster.address: nothing answers at {host}:{port} ({error.strerror or error}). "
            "Start the cluster with `ray start --head`, or set it to null to start one here."
        ) from None


@contextmanager
def _own_signals() -> Iterator[None]:
    """Ray takes SIGTERM, which a job needs in order to end in a way that it can go on from."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)
