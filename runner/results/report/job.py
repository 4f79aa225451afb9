"""`report.html`: one job's accuracy, speed, lengths and acceptance, and some of its answers."""

from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...readers.records import Record
from ...readers.rows import Rows
from ...settings.input import InputSettings
from ...settings.sampling import MAX_CHOICES
from ...settings.templates import as_prompt_text
from ...text.decoding import Decoder
from ...text.tokenizer import Tokenizer
from ..accuracy import Band, Tally
from ..derived import results_by_row
from ..gold import gold_of
from ..summary import LITTLE_MASS, has_several_samples
from .page import Axis, clipped, number, prompt_of, render
from .timeline import Timeline

_EXAMPLES = 5  # in each list
_TOKENS_SHOWN = 256  # of an answer
_COLUMNS = 32  # in a plot
_MOST_LABELS = 12  # in the confusion matrix
_DARKEST = 4.0  # nats
_SHADES = 8


class MatrixLine(NamedTuple):
    heading: str
    cells: list[tuple[int, float, str]]  # a count, its share of the line, and whether that is right or wrong
    figures: list[float | None]  # recall, precision and F1


class Matrix(NamedTuple):
    columns: list[str]
    lines: list[MatrixLine]


class Plot(NamedTuple):
    title: str
    unit: str
    columns: list[tuple[str, float]]
    is_of_run: bool = False  # it shows the engine's work, which jobs that run together share


class Example(NamedTuple):
    doubt: float
    place: int  # in the results, which settles ties
    row: Record
    result: dict[str, Any]


class _Survey:
    """The lengths and the few examples that the page shows, from one pass over the results."""

    def __init__(self, rows: Rows, results: Path) -> None:
        self.prompt_lengths: Counter[int] = Counter()
        self.answer_lengths: Counter[int] = Counter()
        self.choices: Counter[str] = Counter()  # how often each was picked
        self.first: list[Example] = []
        self.failed: list[Example] = []
        self.wrong: list[Example] = []  # the most certain, or else the first
        self.most_certain: list[Example] = []
        self.least_certain: list[Example] = []
        lines = ((row, result) for row, samples in results_by_row(rows, results) for result in samples)
        for place, (row, result) in enumerate(lines):
            doubt = _doubt(result)
            example = Example(doubt or 0.0, place, row, result)
            if len(plain := self.failed if "error" in result else self.first) < _EXAMPLES:
                plain.append(example)
            if "error" not in result:
                self.prompt_lengths[result["prompt_tokens"]] += 1
                if "choice_probs" in result:
                    self._count_choice(result["choice_probs"], result["text"])
                elif "embedding" not in result and "score" not in result:
                    self.answer_lengths[len(result["token_ids"])] += 1
                if result.get("correct") is False:
                    insort(self.wrong, example)
                    del self.wrong[_EXAMPLES:]
            if doubt is not None:
                insort(self.most_certain, example)
                insort(self.least_certain, example, key=lambda it: (-it.doubt, -it.place))
                del self.most_certain[_EXAMPLES:], self.least_certain[_EXAMPLES:]

    def _count_choice(self, shares: dict[str, float], text: str) -> None:
        """Rows may each bring choices of their own, so only the first so many are told apart."""
        if text in shares and (text in self.choices or len(self.choices) < MAX_CHOICES):
            self.choices[text] += 1

    def lists(self) -> dict[str, list[Example]]:
        """The examples by their headings. In a small job, the most and the least certain share what there is."""
        ranked = sorted({it.place: it for it in self.most_certain + self.least_certain}.values())
        half = len(ranked) // 2
        ends = {"Least certain answers": ranked[half:][::-1], "Most certain answers": ranked[:half]}
        wrong = {"Most certain wrong answers" if ranked else "First wrong answers": self.wrong}
        return wrong | (ends if half else {"First answers": self.first}) | {"First failures": self.failed}


def job_page(
    model: str,
    summary: Mapping[str, Any],
    rows: Rows,
    results: Path,
    settings: InputSettings,
    tokenizer: Tokenizer,
    timeline: Timeline | None,
    tally: Tally | None = None,
    thumbnails: Callable[[Record], list[str]] = lambda _: [],
) -> bytes:
    """The whole page as HTML. `timeline` is None if the job was complete before this run."""
    survey = _Survey(rows, results)
    plots = [
        *_throughput(timeline),
        Plot("Prompts by length", "tokens", _histogram(survey.prompt_lengths)),
        Plot("Answers by length", "tokens", _histogram(survey.answer_lengths)),
        Plot("Drafted tokens accepted, in percent", "position in the draft", _acceptance(summary), is_of_run=True),
    ]
    return render(
        "job.html",
        model=model,
        summary=summary,
        several_samples=has_several_samples(summary),
        little_mass=LITTLE_MASS,
        matrix=tally and matrix_of(tally),
        bands=tally and list(bands_of(tally)),
        gold_of=lambda row: as_prompt_text(gold_of(row.fields, settings.gold or "")),
        plots=[plot for plot in plots if plot.columns],
        choices=survey.choices.most_common(_MOST_LABELS),
        lists={title: examples for title, examples in survey.lists().items() if examples},
        prompt_of=lambda row: prompt_of(row.fields, settings),
        thumbnails=thumbnails,
        shaded=lambda result: _shaded(result, tokenizer),
        legend=[(_shade(nats), nats) for nats in (0, 0.5, 1, 2, 3, _DARKEST)],
        tokens_shown=_TOKENS_SHOWN,
    )


def matrix_of(tally: Tally) -> Matrix:
    """The confusion matrix without empty lines. The columns "(other)" and "(none)" show only if they have counts."""
    labels, counts = tally.confusion(_MOST_LABELS)
    headings = [label.label for label in labels] + ["(other)", "(none)"]
    places = [at for at in range(len(headings)) if at < len(labels) or any(line[at] for line in counts)]
    lines = []
    for place, line in enumerate(counts):
        if not (total := sum(line)):
            continue
        figures: list[Any] = [None] * 3
        kinds = {place: "mixed"}  # two other labels may or may not be the same one
        if place < len(labels):
            label, kinds = labels[place], {place: "right"}
            figures = [label.correct / total, label.correct / label.answered if label.answered else None, label.f1]
        cells = [(line[at], line[at] / total, kinds.get(at, "wrong")) for at in places]
        lines.append(MatrixLine(headings[place], cells, figures))
    return Matrix([headings[at] for at in places], lines)


def bands_of(tally: Tally) -> Iterator[tuple[Band, float]]:
    """The bands of confidence from the surest down, each with the accuracy of all results that are at least as sure."""
    results = correct = 0
    for band in reversed(tally.bands):
        results, correct = results + band.results, correct + band.correct
        if band.results:
            yield band, correct / results


def _doubt(result: dict[str, Any]) -> float | None:
    """Any figure that grows as the model is less sure."""
    if "confidence" in result:
        return float(1 - result["confidence"])
    if "logprob" in result:
        return float(-result["logprob"] / max(len(result["token_ids"]), 1))
    return result.get("mean_entropy")


def _shaded(result: dict[str, Any], tokenizer: Tokenizer) -> Iterator[tuple[str, int, float]]:
    """Each token's text, shade and entropy. A character of several tokens takes the highest of theirs."""
    decoder, highest = Decoder(tokenizer, []), 0.0
    for token, entropy in zip(result["token_ids"][:_TOKENS_SHOWN], result["entropy"], strict=False):
        highest = max(highest, entropy)
        if piece := decoder.push(token):
            yield clipped(piece, 40), _shade(highest), highest
            highest = 0.0


def _shade(nats: float) -> int:
    return round(_SHADES * min(nats / _DARKEST, 1))


def _throughput(timeline: Timeline | None) -> Iterator[Plot]:
    if timeline is not None and len(timeline.points) > 1:
        of = "tokens" if timeline.points[-1].tokens else "results"
        width = Axis.up_to(timeline.points[-1].seconds).ticks[1] / 8
        columns = [(number(start), rate) for start, rate in timeline.rates(of, width)]
        title = "Generated tokens per second" if of == "tokens" else "Results per second"
        yield Plot(title, "seconds", columns, is_of_run=True)


def _histogram(counts: Counter[int]) -> list[tuple[str, float]]:
    if not counts:
        return []
    width = max(counts) // _COLUMNS + 1
    starts = range(0, max(counts) + 1, width)
    return [(f"{start:,}", sum(counts[length] for length in range(start, start + width))) for start in starts]


def _acceptance(summary: Mapping[str, Any]) -> list[tuple[str, float]]:
    positions = enumerate(summary["acceptance_by_position"][:_COLUMNS], 1)
    return [(str(position), 100 * counts["rate"]) for position, counts in positions]
