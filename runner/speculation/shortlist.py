"""Sampling for a head with a cut vocabulary. The device knows only its ids, and the noise belongs to the target's."""

from collections.abc import Sequence

import numpy as np

from ...ops import NO_TOKEN, Picks, Sampler
from ...ops.sampling import position_key, uniform


def resampled(
    picks: Picks, tokens: np.ndarray, samplers: Sequence[Sampler], positions: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The target's ids and their log-probabilities, from greedy picks. A sampled row chooses among its top tokens."""
    chosen, logprobs = np.where(picks.tokens == NO_TOKEN, NO_TOKEN, tokens[picks.tokens]), picks.logprobs.copy()
    rows = [row for row, sampler in enumerate(samplers) if sampler.temperature and chosen[row] != NO_TOKEN]
    if not rows:
        return chosen, logprobs
    settings = [(it.temperature, it.top_k or np.inf, it.top_p, it.min_p) for it in (samplers[row] for row in rows)]
    temperature, top_k, top_p, min_p = np.array(settings).T[:, :, None]
    listed, scores = picks.top_tokens[rows], picks.top_logprobs[rows]
    places = np.arange(listed.shape[1])
    z = np.where((listed != NO_TOKEN) & (places < top_k), (scores - scores[:, :1]) / temperature, -np.inf)
    weights = np.exp(z)
    kept = (weights.cumsum(1) - weights < top_p * weights.sum(1, keepdims=True)) & (weights >= min_p)
    keys = np.array([[position_key(samplers[row].key, positions[row])] for row in rows], np.uint64)
    noise = uniform(keys.astype(np.uint32), (keys >> 32).astype(np.uint32), tokens[listed].astype(np.uint32))
    best = np.arange(len(rows)), np.where(kept, z - np.log(-np.log(noise)), -np.inf).argmax(1)
    chosen[rows], logprobs[rows] = tokens[listed[best]], scores[best]
    return chosen, logprobs
