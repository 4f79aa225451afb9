"""`summary.json`, and the closing lines that are made from it."""

import json
import resource
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..engine.worker import Worker
from ..input.records import shown
from .folder import Folder
from .journal import Totals

_LABELS_SHOWN = 8


def summarize(
    worker: Worker,
    totals: Totals,
    rows: int,
    resumed: int,
    load_seconds: float,
    seconds: float,
    sha256: str,
    copied: int = 0,
) -> dict[str, Any]:
    """`copied` counts the rows that `output.reuse` left nothing to do for."""
    engine = worker.statistics.summary()
    whole_job = {
        "rows": rows,
        "failed": totals.failed,
        "retryable": totals.retryable,
        "resumed": resumed,
        "cut_off": totals.cut_off,
        "prompt_tokens": totals.prompt_tokens,
        "generated_tokens": totals.generated_tokens,
    }
    return {
        **whole_job,
        "generated_in_this_run": engine["generated_tokens"],
        "load_seconds": load_seconds,
        "seconds": seconds,
        "tokens_per_second": engine["generated_tokens"] / seconds,
        "rows_per_second": (rows - resumed - copied) / seconds,
        **{key: value for key, value in engine.items() if key not in whole_job},
        "backend": worker.backend_name,
        "exact": worker.exact,
        "peak_memory_bytes": _peak_memory(),
        "results_sha256": sha256,
    }


def rows_per_second(summary: Mapping[str, Any]) -> float:
    """Earlier releases did not store it."""
    return float(summary.get("rows_per_second", (summary["rows"] - summary["resumed"]) / summary["seconds"]))


def mean_entropy(results: Path) -> float | None:
    """Over all the generated tokens."""
    total, tokens = 0.0, 0
    with results.open("rb") as file:
        for entropies in (json.loads(line).get("entropy", ()) for line in file):
            total, tokens = total + sum(entropies), tokens + len(entropies)
    return total / tokens if tokens else None


def closing_lines(summary: dict[str, Any], folder: Folder) -> Iterator[str]:
    resumed = f", {summary['resumed']:,} of them from an earlier run" if summary["resumed"] else ""
    cut_off = f", {summary['cut_off']:,} cut off by a length limit" if summary["cut_off"] else ""
    yield f"Rows     {summary['rows'] - summary['failed']:,} done{resumed}, {summary['failed']:,} failed{cut_off}"
    if "accuracy" in summary:
        yield from _accuracy_lines(summary)
    if summary.get("reused") or summary.get("continued"):
        yield f"Reused   {summary['reused']:,} results whole, and the tokens of {summary['continued']:,} more"
    yield (
        f"Tokens   {summary['prompt_tokens']:,} in prompts ({summary['cached_prompt_tokens']:,} from the cache), "
        f"{summary['generated_tokens']:,} generated"
    )
    speed = f"{summary['tokens_per_second']:,.1f} tokens/s"
    if not summary["generated_in_this_run"]:  # scoring and labelling
        speed = f"{rows_per_second(summary):,.1f} rows/s"
    yield (
        f"Speed    {speed} for {summary['seconds']:,.1f} s on {summary['backend']}, "
        f"after {summary['load_seconds']:,.1f} s of loading"
    )
    yield f"Memory   {summary['peak_memory_bytes'] / 1e6:,.0f} MB at the peak, {summary['preemptions']:,} evictions"
    if "workers" in summary:
        yield (
            f"Workers  {summary['workers']:,}, the largest with {summary['worker_peak_memory_bytes'] / 1e6:,.0f} MB, "
            f"{summary['worker_restarts']:,} restarts"
        )
    if summary["drafted_tokens"]:
        yield from _acceptance_lines(summary)
    if summary.get("mixed_bits"):
        yield "Bits     mixed: not all results come from one backend and one version of its arithmetic"
    files = [folder.results, folder.batch_output, *folder.copies.values(), folder.profile, folder.report]
    for place, file in enumerate(file for file in files if file.exists()):
        yield f"{'' if place else 'Results':<9}{file}"


def _accuracy_lines(summary: dict[str, Any]) -> Iterator[str]:
    (low, high), labels = summary["accuracy_interval"], summary["labels"]
    yield (
        f"Accuracy {summary['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}), "
        f"{summary['correct']:,} of {summary['judged']:,} right, macro F1 {summary['macro_f1']:.3f}"
    )
    counts = [f"{shown(it['label'])} {it['correct']:,} of {it['gold']:,}" for it in labels if it["gold"]]
    if len(counts) <= _LABELS_SHOWN:
        yield f"         by label: {', '.join(counts)}"
    if summary["without_gold"]:
        yield f"         rows left out, as they have no right answer: {summary['without_gold']:,}"


def _acceptance_lines(summary: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Drafts   {summary['accepted_tokens']:,} of {summary['drafted_tokens']:,} tokens accepted, "
        f"{summary['tokens_per_target_step']:.2f} tokens per target step"
    )
    drafters = summary["acceptance_by_drafter"].items()
    yield "         by drafter: " + ", ".join(f"{name} {it['rate']:.0%} of {it['drafted']:,}" for name, it in drafters)
    yield "         by position: " + " ".join(f"{it['rate']:.0%}" for it in summary["acceptance_by_position"][:16])


def _peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
