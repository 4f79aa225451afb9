from collections import defaultdict
from pathlib import Path

from paddlewheel.runner.job.outcome import Outcome, Status
from paddlewheel.runner.sweep.table import Job, Table


def job(seconds, results="a", **figures):
    summary = defaultdict(int, rows=8, seconds=seconds, results_sha256=results, **figures)
    return Job(Path("folder"), {"seconds": str(seconds), "fixed": "1"}, Outcome(Status.DONE, summary))


def test_only_whole_runs_with_identical_results_compete_and_three_percent_is_a_tie():
    marked = [
        (job(102.9), "tie"),
        (job(100), "fastest"),
        (job(103.1), ""),
        (job(1, resumed=7), "resumed"),
        (job(2, "b"), ""),
        (job(300, "c"), ""),
        (job(200, "c"), "fastest"),
        (job(3, "d", retryable=1), ""),
        (job(4, "d", retryable=1), ""),
    ]
    table = Table([one for one, _ in marked])
    assert [table.mark(one) for one in table.jobs] == [mark for _, mark in marked]
    assert table.varied == ["seconds"]
