"""How a card chooses, on a memory whose clock each launch advances by a made-up cost."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton")

from paddlewheel.ops.cuda import Gpu, trial, variants, verdicts
from paddlewheel.ops.cuda.launch import Extent, Launch
from paddlewheel.ops.cuda.memory import fetched
from paddlewheel.ops.cuda.program import Program, Stopwatch
from paddlewheel.ops.cuda.tensors import BFLOAT16, FLOAT32
from paddlewheel.ops.errors import SetupError
from tests.ops.cuda.interpreter import SMALL_GPU, InterpretedMemory

# A candidate copies rows. Its number of warps stands for its seconds, and its stages for a fault.
UNCOMPILABLE, UNLAUNCHABLE, FATAL, TOO_LARGE = 2, 3, 4, 5
USUAL = {"default": {"warps": 100}, "slow": {"warps": 200}, "fast": {"warps": 50}, "quick": {"warps": 70}}


class Card(InterpretedMemory):
    now, dead = 0.0, False

    def __init__(self, gpu=SMALL_GPU, tune=True):
        super().__init__(gpu)
        variants.variants_of(self).tune = tune

    def bind(self, launch):
        if launch.variant.stages == UNCOMPILABLE:
            raise RuntimeError("ptxas failed")
        if launch.variant.stages == TOO_LARGE:
            raise MemoryError
        return super().bind(launch)

    def run(self, launches):
        for launch in launches:
            if launch.variant.stages == UNLAUNCHABLE:
                raise RuntimeError("invalid argument")
            self.dead |= launch.variant.stages == FATAL
            Card.now += launch.variant.warps / 1000
        if len(launches) == 1:  # a graph is only ever timed
            super().run(launches)

    def synchronize(self):
        if self.dead:
            raise OSError("an illegal memory access")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trial, "_EVICTING_WORDS", 16)
    monkeypatch.setattr(trial, "perf_counter", lambda: Card.now)
    return tmp_path / "paddlewheel"


def copy(on, candidate):
    x = on.noise(on.fixed_count(3), 16, FLOAT32)
    out, word = on.rows(x.count, 16, FLOAT32), x.count.word
    arguments = {"source": x.data, "scales": x.data, "index": word, "index_stride": 0, "out": out.data, "scale": 1.0}
    arguments |= x.count.arguments | {"width": Extent(16), "ROWS": 4, "COLUMNS": 16} | candidate
    on.add("copy", x.count, lambda rows: Launch("rows.gather", (1,), **arguments))
    return [out]


def chosen(memory, candidates=USUAL, shape=(3,), **options):
    candidate = variants.choose(Program(memory, Stopwatch()), "copy", shape, candidates, copy, **options)
    return next(name for name in candidates if candidates[name] is candidate)


def test_the_fastest_candidate_wins_but_not_by_a_hair():
    memory = Card()
    assert chosen(memory) == "fast"
    assert [each.seconds for each in variants.variants_of(memory).findings] == pytest.approx([0.1, 0.2, 0.05, 0.07])
    assert chosen(memory, {"default": {"warps": 100}, "close": {"warps": 99}}) == "default"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"scale": 1 + 2**-23}, "other bits"),
        ({"limit": 2}, "other bits"),
        ({"stages": UNCOMPILABLE}, "RuntimeError: ptxas failed"),
        ({"stages": UNLAUNCHABLE}, "RuntimeError: invalid argument"),
    ],
)
def test_a_faster_candidate_that_is_wrong_or_broken_is_passed_over(change, fault):
    memory = Card()
    assert chosen(memory, USUAL | {"fast": USUAL["fast"] | change}) == "quick"
    assert [each.fault for each in variants.variants_of(memory).findings] == ["", "", fault, ""]


@pytest.mark.slow
def test_a_winner_that_fails_the_proof_gives_way_to_the_next():
    def proof(on, candidate):
        return copy(on, candidate | {"scale": 2.0 if candidate is USUAL["fast"] else 1.0})

    assert chosen(Card(), proof=proof) == "quick"


def test_only_the_likely_candidates_are_probed():
    assert chosen(Card(), likely=["slow", "quick"]) == "quick"


@pytest.mark.slow
def test_a_candidate_that_stops_the_gpu_is_left_out_from_then_on_at_every_shape():
    candidates = USUAL | {"fast": {"warps": 50, "stages": FATAL}}
    with pytest.raises(SetupError, match=r"copy \(fast\).*Run the job again"):
        chosen(Card(), candidates)
    assert chosen(Card(), candidates) == chosen(Card(), candidates, shape=(4,)) == "quick"


@pytest.mark.slow
def test_a_later_process_probes_only_for_another_card_shape_or_source(monkeypatch):
    def probes(memory, **options):
        assert chosen(memory, **options) == "fast"
        return bool(memory.ran)

    assert probes(Card())
    assert not probes(Card())
    assert probes(Card(), shape=(4,))
    assert probes(Card(Gpu("another", 90, 2, SMALL_GPU.shared_bytes)))
    monkeypatch.setattr(verdicts, "_source_digest", lambda folder: "edited")
    assert probes(Card())


@pytest.mark.slow
@pytest.mark.parametrize("damage", [b"", b'"sl', b"\xff\xfe\xfa", b'"gone"', b'{"slow": 1}'])
def test_a_damaged_choice_is_made_again(store, damage):
    chosen(Card())
    (path,) = store.iterdir()
    path.write_bytes(damage)
    assert chosen(Card()) == "fast"


def test_a_store_that_cannot_be_written_stops_nothing(store):
    store.write_text("a file where the folder should be")
    assert chosen(Card()) == "fast"


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "meanwhile"), [(TOO_LARGE, "default"), (UNCOMPILABLE, "quick")])
def test_a_race_that_a_candidate_could_not_run_is_run_again_by_the_next_process(fault, meanwhile):
    assert chosen(Card(), USUAL | {"fast": {"stages": fault}}) == meanwhile
    assert chosen(Card()) == "fast"


def test_a_failed_capture_ends_the_job_and_stores_no_verdict():
    class Failing(Card):
        def record(self, launch_all):
            if self.calls["record"] >= 2:  # those of the default
                raise OSError("operation not permitted when stream is capturing")
            return super().record(launch_all)

    with pytest.raises(SetupError, match=r"device\.tune.*stream is capturing"):
        chosen(Failing())
    assert chosen(Card()) == "fast"


def test_a_candidate_that_another_process_is_running_is_not_taken_for_a_crash(store):
    winners = []

    class Slow(Card):
        def run(self, launches):
            if launches[0].variant.warps == USUAL["fast"]["warps"] and not winners:
                winners.append(chosen(Card(), shape=(4,)))
            super().run(launches)

    assert [chosen(Slow()), *winners] == ["fast", "fast"]
    assert {path.suffix for path in store.iterdir()} == {".json"}


def test_a_job_that_does_not_tune_runs_no_candidate_whatever_this_machine_has_raced():
    assert chosen(Card()) == "fast"
    memory = Card(tune=False)
    assert chosen(memory) == "default"
    assert not memory.calls


def test_a_recorded_winner_runs_without_a_race_only_on_its_own_card_shape_and_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "PROVED", record := tmp_path / "proved.json")
    record.write_text("{}")
    record.write_text(verdicts.with_proved(SMALL_GPU, {"copy (3)": "quick"}))
    for tune in (False, True):
        assert chosen(memory := Card(tune=tune)) == "quick"
        assert not memory.calls
    assert chosen(Card(tune=False), shape=(4,)) == "default"
    assert chosen(Card(), shape=(4,)) == "fast"
    for change in ({"name": "another"}, {"assembler": "12.9"}, {"processors": 1}):
        assert chosen(Card(replace(SMALL_GPU, **change), tune=False)) == "default"
    monkeypatch.setattr(verdicts, "_source_digest", lambda folder: "edited")
    assert chosen(Card(tune=False)) == "default"


def test_each_race_is_announced_before_it_runs_and_reported_after():
    memory, lines = Card(), []
    variants.variants_of(memory).progress = lambda line: lines.append((line, bool(memory.ran)))
    chosen(memory)
    assert lines[0] == ("Kernel race 1: copy (3)", False)
    assert "fast 50000.0 µs (chosen)" in lines[1][0]


def test_the_default_is_taken_unless_another_is_forced():
    memory = InterpretedMemory()
    choices = variants.variants_of(memory)
    assert chosen(memory) == "default"
    for forced, name in (({"copy": "slow"}, "slow"), ({"copy": "absent"}, "default"), ({"other": "slow"}, "default")):
        with choices.forcing(forced):
            assert chosen(memory) == name
    assert list(choices.offered) == [("copy", "slow"), ("copy", "fast"), ("copy", "quick")]
    assert not memory.ran


def test_noise_is_varied_repeatable_and_within_its_size():
    memory = InterpretedMemory()
    on = trial.Trial(memory)
    first, again, other = (
        fetched(memory, on.noise(on.fixed_count(50), 100, BFLOAT16, seed, size=2).start, 5000).astype(float)
        for seed in (0, 0, 1)
    )
    assert (first == again).all()
    assert abs(np.corrcoef(first, other)[0, 1]) < 0.05
    assert abs(first).max() <= 2
    assert first.std() == pytest.approx(2 / 7**0.5, rel=0.05)  # of the cube of a uniform
