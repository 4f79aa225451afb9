"""The backend protocol as plain definitions: float64, a loop for each token, no tiles and no padding."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

from paddlewheel.ops import MAX_TOP_LOGPROBS, NO_TOKEN, Entropy, Picks, Sampler
from paddlewheel.ops.batch import NO_MASK
from paddlewheel.ops.check.definition import allowed_logits


def stored(values, precision):
    return values.astype(ml_dtypes.bfloat16 if precision.dtype == "bfloat16" else np.float32).astype(np.float64)


def log_softmax(x):
    return x - x.max() - np.log(np.exp(x - x.max()).sum())


def entropy(logits):
    logprobs = log_softmax(logits[logits > -np.inf])
    return -(np.exp(logprobs) * logprobs).sum()


class Definitions:
    """A reference for `ops.check`. It does not quantize, and its pick is always the best allowed token."""

    name = "definitions"

    def load_linear(self, weight, precision, bias=None):
        return stored(weight, precision), 0 if bias is None else bias

    def load_gated(self, gate, up, precision):
        return stored(gate, precision), stored(up, precision)

    def load_experts(self, gate, up, down, precision):
        return [[stored(matrix, precision) for matrix in expert] for expert in zip(gate, up, down, strict=True)]

    def load_norm(self, weight, epsilon, precision):
        return stored(weight, precision), epsilon

    def new_cache(self, blocks, block_size, kv_heads, head_dim, precision):
        return SimpleNamespace(slots=np.zeros((blocks * block_size, 2, kv_heads, head_dim)), precision=precision)

    def capture(self, batch, forward):
        return forward

    def put(self, array):
        return array.astype(np.float64)

    get = load_table = put

    def embed(self, table, batch, scale=1.0):
        return table[0][batch.tokens["id"][: batch.count("tokens")]] * scale

    def select(self, x, batch):
        return x[batch.picks["row"][: batch.count("picks")]]

    def norm(self, x, norm):
        return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + norm[1]) * norm[0]

    def linear(self, x, weight, *, scale=1.0, relu=False, add_to=None):
        y = x @ weight[0].T + weight[1]
        return (0 if add_to is None else add_to) + scale * (y.clip(min=0) if relu else y)

    def gated(self, x, weight, activation="silu"):
        g = x @ weight[0].T
        gelu = g / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3)))
        return (g / (1 + np.exp(-g)) if activation == "silu" else gelu) * (x @ weight[1].T)

    def rotate_and_cache(self, qkv, cache, batch, rotary=None, head_norms=None):
        kv_heads, head_dim = cache.slots.shape[2:]
        tokens = batch.tokens[: len(qkv)]
        *turned, values = np.split(qkv.reshape(len(qkv), -1, head_dim), [-2 * kv_heads, -kv_heads], axis=1)
        for number, heads in enumerate(turned):
            heads = self.norm(heads, head_norms[number]) if head_norms else heads
            if rotary is not None:
                (x, y), (cos, sin) = np.split(heads, 2, axis=2), np.split(rotary[tokens["position"], None], 2, axis=2)
                pairs = (x + 1j * y) * (cos + 1j * sin)
                heads = np.concatenate([pairs.real, pairs.imag], axis=2)
            turned[number] = heads
        cache.slots[tokens["slot"]] = stored(np.stack([turned[1], values], axis=1), cache.precision)
        return turned[0].reshape(len(qkv), turned[0].shape[1] * head_dim)

    def attend(self, queries, cache, batch, attention):
        size, (kv_heads, head_dim) = batch.capacity.block_size, cache.slots.shape[2:]
        result = queries.reshape(len(queries), -1, head_dim).copy()
        for token, heads in zip(batch.tokens, result, strict=False):
            span, position = batch.spans[token["span"]], token["position"]
            seen = np.arange(span["source_length"] if attention.cross else span["end"])
            if attention.causal and not attention.cross:
                seen = seen[: position + 1][-(attention.window or 0) :]
            blocks = batch.heap[span["source_table" if attention.cross else "table"] + seen // size]
            for head, query in enumerate(heads):
                keys, values = cache.slots[blocks * size + seen % size, :, head * kv_heads // len(heads)].swapaxes(0, 1)
                scores = attention.scale * keys @ query
                if attention.bias is not None:
                    reach = attention.bias.shape[1] // 2
                    scores += attention.bias[head, np.clip(seen - position, -reach, reach) + reach]
                heads[head] = np.exp(log_softmax(scores)) @ values
        return result.reshape(queries.shape)

    def route(self, logits, routing):
        choices = []
        for token, row in enumerate(logits):
            probabilities = np.exp(log_softmax(row))
            correction = 0 if routing.correction is None else routing.correction[0]
            experts = np.argsort(-(probabilities + correction), kind="stable")[: routing.top]
            total = max(probabilities[experts].sum(), routing.floor) if routing.normalize else 1
            choices += [(e, token, rank, probabilities[e] / total * routing.scale) for rank, e in enumerate(experts)]
        ranks = [np.array([token if r == rank else -1 for _, token, r, _ in choices]) for rank in range(routing.top)]
        return SimpleNamespace(choices=choices, ranks=ranks)

    def experts(self, x, routes, weights):
        return np.array([w * self.gated(x[token], weights[e]) @ weights[e][2].T for e, token, _, w in routes.choices])

    def zip_add(self, accumulator, rows, index):
        accumulator[index[index >= 0]] += rows[index >= 0]
        return accumulator

    def split(self, x, rows):
        return np.split(x, range(rows, len(x), rows))

    def join(self, pieces):
        return np.concatenate(pieces)

    def sample(self, logits, batch):
        rows = [self._pick(row, record, batch) for row, record in zip(logits, batch.picks, strict=False)]
        return Picks(*map(np.array, zip(*rows, strict=True)))

    def _pick(self, logits, record, batch):
        def listed(name):
            return batch.heap[record[name] :][: record[f"{name}_length"]].tolist()

        vocabulary = np.arange(batch.capacity.vocabulary)
        mask = np.ones(len(vocabulary), bool)
        if record["mask"] != NO_MASK:
            mask = (batch.heap[record["mask"] + vocabulary // 32] >> vocabulary % 32) & 1 == 1
        names = ("repetition_penalty", "presence_penalty", "frequency_penalty", "prompt_length")
        sampler = Sampler(**{name: record[name].item() for name in names}, held_tokens=listed("held"), held_until=2**31)
        allowed, logprobs = allowed_logits(logits, sampler, listed("history"), mask), log_softmax(logits)
        top = np.argsort(-logprobs[vocabulary], kind="stable")[:MAX_TOP_LOGPROBS]
        source = logits if record["entropy"] == Entropy.MODEL else allowed / (float(record["temperature"]) or 1)
        token = allowed.argmax() if np.isfinite(allowed.max()) else NO_TOKEN
        return token, logprobs[token], logprobs[record["given"]], entropy(source), top, logprobs[top]
