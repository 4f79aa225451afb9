"""A runner that dies or stalls on cue, for jobs to name as `runner._target_`."""

import os
import signal
import time
from pathlib import Path

from paddlewheel.runner.engine.load import load_runner


def staged_runner(stage, fatal=None, fatal_once=None, held=None, **settings):
    """Each of the three is a row's id. A held row stops its worker until the folder `stage` has a file `go`."""
    import ray

    stage = Path(stage)
    (stage / f"worker-{os.getpid()}").write_text(ray.get_runtime_context().get_node_id())
    runner = load_runner(**settings)
    add = runner.add

    def staged_add(request):
        if request.id == fatal or (request.id == fatal_once and not (stage / "died").exists()):
            (stage / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while request.id == held and not (stage / "go").exists():
            time.sleep(0.1)
        add(request)

    runner.add = staged_add
    return runner
