from collections import defaultdict

import pytest
import scipy.stats

from paddlewheel.runner.job.outcome import Outcome, Status
from paddlewheel.runner.sweep.ranking import Duel
from paddlewheel.runner.sweep.table import Job, Table
from tests.jobs import write_rows


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (5, 0), (6, 0), (4, 4), (30, 17), (50_500, 49_700)])
def test_the_p_value_is_that_of_the_exact_binomial_test(wins, losses):
    assert Duel(wins, losses).p_value == pytest.approx(scipy.stats.binomtest(wins, wins + losses).pvalue, rel=1e-6)


def job(tmp_path, name, marks, samples=1):
    (tmp_path / name).mkdir()
    lines = [{"id": id, "correct": mark == "1"} for id, mark in enumerate(marks) for _ in range(samples)]
    write_rows(tmp_path / name / "results.jsonl", lines)
    accuracy = marks.count("1") / len(marks)
    summary = defaultdict(int, seconds=1, results_sha256=name, accuracy=accuracy, accuracy_interval=[0, 1])
    return Job(tmp_path / name, {"prompt": name}, Outcome(Status.DONE, summary))


def test_jobs_are_ranked_by_accuracy_and_a_lead_is_judged_row_by_row(tmp_path):
    table = Table(
        [
            Job(tmp_path / "failed", {"prompt": "failed"}, Outcome(Status.UNUSABLE, error="no")),
            job(tmp_path, "behind", "1" * 8 + "0" * 12),  # six rows behind, and ahead on none
            job(tmp_path, "unlike", "1" * 2 + "0" * 12 + "1" * 6),  # as far behind, but ahead on six
            job(tmp_path, "sampled", "1" * 11 + "0" * 9, samples=8),  # three rows, however many samples
            job(tmp_path, "fewer", "10"),
            job(tmp_path, "best", "1" * 14 + "0" * 6),
        ]
    )
    assert [(one.overrides["prompt"], table.standing(one)) for one in table.jobs] == [
        ("best", "best"),
        ("sampled", "within noise"),
        ("fewer", "other rows"),
        ("behind", "worse"),
        ("unlike", "within noise"),
        ("failed", ""),
    ]
    assert "over prompt=sampled is within noise: it does better on 3 rows and worse on 0" in table.lead
    assert "more than noise" in Table([table.jobs[3], table.jobs[0]]).lead


def test_a_long_path_in_the_table_loses_whole_folders(tmp_path):
    jobs = [job(tmp_path, name, "1") for name in "ab"]
    jobs[0].overrides["prompt"] = "experiments/sentiment_of_reviews/prompts/with_examples.txt"
    assert " …/prompts/with_examples.txt " in "".join(Table(jobs).text_lines())
