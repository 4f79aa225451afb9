"""Connects this process to a Ray cluster, which it first starts if no address is given."""

import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from loguru import logger

from ...ops import SetupError
from ...ops.host import usable_cores
from ..interrupts import interruptible
from .node import private_node
from .recipe import Recipe
from .settings import ClusterSettings

if TYPE_CHECKING:
    from .pool import Pool

_CONNECT_SECONDS = 10
_DRIVER_SWITCHES: dict[str, Any] = {
    "ENABLE_RAY_CLUSTER": False,  # or Ray looks up this machine's outward address, to put in place of a loopback one
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,  # or under `uv run` each worker installs the packages anew
    "NUM_REDIS_GET_RETRIES": 3,  # of reaching the head, some seconds each
}


@contextmanager
def pool(launch: Recipe) -> Iterator["Pool"]:
    """Ray ends the actors of a driver that has left, so leaving the cluster is all the cleaning up there is."""
    if find_spec("ray") is None:
        raise SetupError("cluster=ray needs Ray, which is not installed. In the checkout, run: pip install '.[ray]'")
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
        from ray._private import ray_constants, worker

        stack.enter_context(patch.multiple(ray_constants, **_DRIVER_SWITCHES))
        stack.enter_context(patch.object(worker, "print_to_stdstream", _log_notice))
        stack.callback(ray.shutdown)
        try:
            with interruptible():  # puts back the handler of SIGTERM, which Ray takes
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            raise SetupError(
                f"The Ray cluster at {address} cannot be joined: {str(error.__cause__ or error).strip()}\n"
                "Run the job on one of its nodes, with its versions of Ray and Python, and its token."
            ) from None
        yield


def _log_notice(notice: dict[str, Any], ignore_prefix: bool) -> None:
    """Ray would print it among the answers, on standard output."""
    logger.debug("Ray: {}", "\n".join(notice["lines"]))


def _knock(host: str, port: int) -> None:
    """Ray would go on trying for minutes."""
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise SetupError(
            f"cluster.address: nothing answers at {host}:{port} ({error.strerror or error}). "
            "Start the cluster with `ray start --head`, or set it to null to start one here."
        ) from None
