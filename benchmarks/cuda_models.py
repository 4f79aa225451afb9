"""Whole random-weight models on a backend, driven without the runner and its dependencies."""

import tempfile
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.load import load_model
from paddlewheel.ops import Batch, Capacity, Entropy, Precision, Sampler, Span
from paddlewheel.ops.batch import NULL_SLOT, Recurrence
from tests.checkpoints import FAMILIES, tiny_checkpoint

_LIMIT = 2e-3  # on a float32 log-probability
_SAMPLER = Sampler(temperature=0.8, top_p=0.9, key=7, logprobs=True, entropy=Entropy.SAMPLING)
_INTERPRETED = ("llama", "granitemoe", "t5")  # with one layer; the others would take minutes
_IN_INT8 = ("llama", "deepseek_v3")


class Session:
    """A model with room for some sequences of random tokens, each in blocks of its own."""

    def __init__(self, backend, model, sequences, length, tokens, picks, block_size=16):
        self.backend = backend
        self.texts = np.random.default_rng(0).integers(model.vocab_size, size=(sequences, length + 1)).tolist()
        self._blocks = -(-length // block_size)
        self._batch = Batch(Capacity(tokens, sequences, picks, length, block_size, model.vocab_size))
        self._source = {}
        blocks = 1 + (sequences + 1) * self._blocks
        self._recurrent = bool(model.cache_groups.recurrent)
        caches = model.new_caches(blocks, block_size, blocks, 1 + sequences)
        self._forward = backend.capture(self._batch, partial(model.forward, self._batch, caches))
        if model.encoder:  # all sequences answer one source
            encode = backend.capture(self._batch, partial(model.encoder.encode, self._batch, caches))
            self._source = {"source_blocks": self._table(sequences), "source_length": length}
            self._batch.fill([Span(self.texts[0][::-1], 0, length, self._table(sequences))])
            encode()

    def _table(self, sequence):
        return range(1 + sequence * self._blocks, 1 + (sequence + 1) * self._blocks)

    def span(self, sequence, start, end, picks=1):
        slot = 1 + sequence
        recurrence = Recurrence(slot if start else NULL_SLOT, slot, end) if self._recurrent else None
        return Span(
            self.texts[sequence], start, end, self._table(sequence), picks, **self._source, recurrence=recurrence
        )

    def step(self, spans):
        self._batch.fill(spans)
        return self.backend.sample(self._forward(), self._batch)

    def outputs(self, edges, company=0):
        """What follows each of sequence 0's positions, if it goes in these chunks beside `company` other tokens."""
        rows = []
        for start, end in pairwise(edges):
            own = replace(self.span(0, start, end, picks=end - start), sampler=_SAMPLER)
            picks = self.step([self.span(1, 0, company, picks=0), own] if company else [own])
            rows.append(np.column_stack([picks.given_logprobs, picks.tokens, picks.logprobs, picks.entropies]))
        return np.concatenate(rows)


def same_bits(label, first, *others) -> bool:
    passed = bool(np.isfinite(first).all()) and all(np.array_equal(first, other) for other in others)
    print(f"{label}: {'same bits' if passed else 'FAILED, the bits differ'}")
    return passed


def check(backend, reference, tiny) -> bool:
    passed, layers = True, {"num_hidden_layers": 1, "num_layers": 1} if tiny else {}
    for family in _INTERPRETED if tiny else FAMILIES:
        quantization = "int8" if family in _IN_INT8 else None
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = Checkpoint.open(tiny_checkpoint(folder, family, **layers))

            def session(on, precision, block_size=16, subbatch_rows=64, checkpoint=checkpoint):
                model = load_model(checkpoint, on, precision, 32, subbatch_rows)
                return Session(on, model, sequences=2, length=18, tokens=24, picks=18, block_size=block_size)

            actual, expected = (session(on, Precision("float32")).outputs([0, 5])[:, 0] for on in (backend, reference))
            error = np.abs(actual - expected).max()
            passed &= bool(error <= _LIMIT)
            print(f"{family}, float32: log-probabilities within {error:.1e}{'' if error <= _LIMIT else ', FAILED'}")

            precision = Precision("bfloat16", quantization)
            whole = session(backend, precision).outputs([0, 18])
            parts = session(backend, precision, block_size=32, subbatch_rows=12).outputs([0, 17, 18], company=2)
            passed &= same_bits(f"{family}, {quantization or 'bfloat16'}, whole and in parts", whole, parts)
    return passed
