"""A Ray node that is private to this machine, kept by a process that ends when its parent does.

`ray.init()` would listen on every interface, and find its own address by routing a socket to a public DNS server.
Even with the dashboard and usage reports off, it starts a server that asks three clouds' metadata services where it is.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import psutil

from ...ops import SetupError
from ...ops.host import available_memory

# Ray's switch for laptops: a process takes loopback as its address, and every server then binds to that alone.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",  # only the dashboard reads them
    "RAY_worker_niceness": "0",
}
_OBJECT_STORE_BYTES = 512 << 20  # rows and results pass through it; a page costs nothing until it is written


@contextmanager
def private_node(cores: int, join: str | None = None) -> Iterator[str]:
    """Start a cluster's head, or another node of the cluster at `join`. Gives the cluster's address."""
    # Other users of this machine can reach loopback too. Ray reads the token once in a process, so it stays set.
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    command = [sys.executable, "-m", __name__, str(cores), join or ""]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        # In a session of its own, Ctrl-C reaches only the driver, which saves what is done and then closes the pipe.
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=os.environ | LOOPBACK | _QUIET,
            start_new_session=True,
        ) as keeper,
    ):
        address = keeper.stdout.readline().strip() if keeper.stdout else ""
        if not address:
            errors.seek(0)
            raise SetupError(f"Ray did not start:\n{errors.read()[-1000:].strip()}\nFix that, or use cluster=none.")
        yield address


def _start(cores: int, join: str | None, folder: str) -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.services import wait_for_node

    class PrivateNode(Node):
        def start_api_server(self, **options: Any) -> None:
            """It serves the dashboard and probes the clouds. Actors need neither."""

    parameters = RayParams(
        gcs_address=join,
        num_cpus=cores,
        memory=available_memory(),
        object_store_memory=_OBJECT_STORE_BYTES,
        resources={"TPU": 0},  # a TPU's type is asked of Google's metadata service
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]  # Ray annotates it as text
        no_monitor=True,  # the autoscaler
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        temp_dir=folder,
    )
    node = PrivateNode(parameters, head=join is None)
    wait_for_node(node.gcs_address, node.plasma_store_socket_name)
    return node


def _keep(cores: int, join: str | None) -> None:
    """Run the node until standard input closes, as it also does when the parent is killed."""
    # Not under TMPDIR, which may be too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        with redirect_stdout(sys.stderr):
            node = _start(cores, join, folder)
        try:
            print(node.gcs_address, flush=True)
            sys.stdin.read()
        finally:
            _end_descendants()


def _end_descendants() -> None:
    """They hold nothing worth saving. Ray's own shutdown takes seconds, and leaves its workers to notice."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _keep(int(sys.argv[1]), sys.argv[2] or None)
