"""The backend protocol as plain definitions: float64, a loop for each token, no tiles and no padding."""

from math import erf
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from paddlewheel.ops import MAX_TOP_LOGPROBS, NO_TOKEN, DeviceInfo, Entropy, Picks, Sampler
from paddlewheel.ops.backend import Gating
from paddlewheel.ops.batch import NO_MASK, NULL_SLOT
from paddlewheel.ops.check.sampler_definition import allowed_logits


def stored(values, precision):
    return values.astype(ml_dtypes.bfloat16 if precision.dtype == "bfloat16" else np.float32).astype(np.float64)


def cached(heads, precision):
    if not precision.cache:
        return stored(heads, precision)
    scales = np.maximum(np.abs(heads).max(axis=-1, keepdims=True), 1e-30) / {"int8": 127, "fp8": 448}[precision.cache]
    steps = heads / scales
    return (np.rint(steps) if precision.cache == "int8" else steps.astype(ml_dtypes.float8_e4m3fn)) * scales


def log_softmax(x):
    return x - x.max() - np.log(np.exp(x - x.max()).sum())


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "silu": lambda g: g * sigmoid(g),
    "gelu": lambda g: g / 2 * (1 + np.vectorize(erf)(g / np.sqrt(2))),
    "gelu_tanh": lambda g: g / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))),
}


def best(scores, count):
    return np.argsort(-scores, kind="stable")[:count]


def entropy(logits):
    logprobs = log_softmax(logits[logits > -np.inf])
    return -(np.exp(logprobs) * logprobs).sum()


class Definitions:
    """A reference for `ops.check`. It does not quantize, and its pick is always the best allowed token."""

    name, info = "definitions", DeviceInfo("definitions")

    def free_memory(self):
        return 2**40

    def load_linear(self, weight, precision, bias=None, heads=None):
        return stored(weight, precision), 0 if bias is None else bias

    def load_gated(self, gate, up, precision):
        return stored(gate, precision), stored(up, precision)

    def load_experts(self, gate, up, down, precision, biases=None, gating=None):
        matrices = [
            [self.load_linear(m, precision, None if biases is None else biases[n][e]) for n, m in enumerate(expert)]
            for e, expert in enumerate(zip(gate, up, down, strict=True))
        ]
        return SimpleNamespace(matrices=matrices, gating=gating or Gating())

    def load_by_head(self, weights, precision):
        return stored(weights, precision)

    def load_scan(self, shape, weights):
        return shape, *map(self.put, weights)

    def load_norm(self, weight, epsilon, precision):
        return stored(weight, precision), epsilon

    def new_cache(self, blocks, block_size, kv_heads, head_dim, precision, windowed=False, latent=False):
        slots = np.zeros((blocks * block_size, 2, kv_heads, head_dim))
        return SimpleNamespace(slots=slots, precision=precision, prefix="window_" * windowed, latent=latent)

    def new_state(self, slots, shape):
        matrices = np.zeros((shape.value_heads, shape.key_dim, shape.value_dim))
        return {NULL_SLOT: (matrices, np.zeros((shape.taps - 1, shape.channels)))}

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
        runs = x.reshape(-1, len(norm[0]))
        return (runs / np.sqrt((runs**2).mean(axis=1, keepdims=True) + norm[1]) * norm[0]).reshape(x.shape)

    def add(self, x, other=None, scale=1.0):
        return (x + (0 if other is None else other)) * scale

    def gate(self, gate, x, activation):
        return ACTIVATIONS[activation](gate) * x

    def cap(self, x, limit):
        return limit * np.tanh(x / limit)

    def layer_norm(self, x, weights, epsilon):
        centred = x - x.mean(axis=1, keepdims=True)
        return centred / np.sqrt(x.var(axis=1, keepdims=True) + epsilon) * weights[0] + weights[1]

    def gelu(self, x, tanh=False):
        return ACTIVATIONS["gelu_tanh" if tanh else "gelu"](x)

    def clip(self, x, low, high):
        return x.clip(low, high)

    def add_positions(self, x, table, batch, second=0):
        places = batch.tokens[["position", "span"]][: len(x)].tolist()
        return x + [table[at + second * (at >= batch.picks["prompt_length"][span])] for at, span in places]

    def pool(self, x, batch, kind, skips=False):
        def pooled(span, pick):
            positions = np.arange(min(pick["prompt_length"] * skips, span["end"] - 1), span["end"])
            rows = x[span["first"] + positions]
            return {
                "first": rows[0],
                "max": rows.max(axis=0),
                "mean": rows.mean(axis=0),
                "root_mean": rows.sum(axis=0) / np.sqrt(len(rows)),
                "weighted_mean": np.average(rows, axis=0, weights=positions + 1),
            }[kind]

        return np.array(list(map(pooled, batch.spans[: batch.count("spans")], batch.picks)))

    def columns(self, parts):
        return np.hstack([rows[:, start:end] for rows, start, end in parts])

    def by_head(self, x, weights):
        return np.hstack([head @ matrix.T for head, matrix in zip(np.hsplit(x, len(weights)), weights, strict=True)])

    def linear(self, x, weight, *, scale=1.0, relu=False, add_to=None):
        y = x @ weight[0].T + weight[1]
        return (0 if add_to is None else add_to) + scale * (y.clip(min=0) if relu else y)

    def gated(self, x, weight, activation="silu"):
        return self.gate(x @ weight[0].T, x @ weight[1].T, activation)

    def rotate_and_cache(self, qkv, cache, batch, rotary=None, head_norms=None, queries_only=False, axes=None):
        kv_heads, head_dim = cache.slots.shape[2:]
        tokens = batch.tokens[: len(qkv)]
        cuts = [] if queries_only else [-kv_heads] if cache.latent else [-2 * kv_heads, -kv_heads]
        parts = np.split(qkv.reshape(len(qkv), -1, head_dim), cuts, axis=1)  # queries, keys and values
        for number, heads in enumerate(parts[:2]):
            heads = self.norm(heads, head_norms[number]) if head_norms else heads
            if rotary is not None:
                x, y, rest = np.split(heads, [rotary.shape[1] // 2, rotary.shape[1]], axis=2)
                places = tokens["position"][:, None] if axes is None else tokens["coordinates"][:, axes[0].astype(int)]
                cos, sin = (half[places, np.arange(half.shape[1])][:, None] for half in np.hsplit(rotary, 2))
                pairs = (x + 1j * y) * (cos + 1j * sin)
                heads = np.concatenate([pairs.real, pairs.imag, rest], axis=2)
            parts[number] = heads
        if not queries_only:
            cache.slots[tokens[cache.prefix + "slot"]] = cached(np.stack([parts[1], parts[-1]], 1), cache.precision)
        return parts[0].reshape(len(qkv), parts[0].shape[1] * head_dim)

    def attend(self, queries, cache, batch, attention):
        size, (kv_heads, head_dim) = batch.capacity.block_size, cache.slots.shape[2:]
        result = queries.reshape(len(queries), -1, head_dim).copy()
        for token, heads in zip(batch.tokens, result, strict=False):
            span, position = batch.spans[token["span"]], token["position"]
            seen = np.arange(span["source_length"] if attention.cross else span["end"])
            if not attention.cross:
                start, end = token["group"] if attention.groups else (0, 0)
                in_group, distances = (start <= seen) & (seen < end), seen - position
                near = np.abs(distances) < (attention.window or np.inf)
                if attention.causal:
                    seen = seen[((distances <= 0) & near) | ((distances > 0) & in_group)]
                else:
                    seen = seen[near & (in_group | (end == 0))]
            blocks = batch.heap[span["source_table" if attention.cross else cache.prefix + "table"] + seen // size]
            for head, query in enumerate(heads):
                keys, values = cache.slots[blocks * size + seen % size, :, head * kv_heads // len(heads)].swapaxes(0, 1)
                scores = attention.scale * keys @ query
                if attention.cap is not None:
                    scores = self.cap(scores, attention.cap)
                if attention.bias is not None:
                    reach = attention.bias.shape[1] // 2
                    scores += attention.bias[head, np.clip(seen - position, -reach, reach) + reach]
                if attention.sinks is not None:
                    scores = np.append(scores, attention.sinks[0, head])
                heads[head] = np.exp(log_softmax(scores))[: len(seen)] @ values
        return result.reshape(queries.shape)

    def scan(self, x, layer, state, batch):
        shape, (*convolution, bias), by_head = layer
        result = np.zeros((len(x), shape.outputs))
        for span in batch.spans[: batch.count("spans")]:
            matrices, earlier = map(np.copy, state[span["state_from"]])
            for token, end in enumerate(range(span["start"] + 1, span["end"] + 1), span["first"]):
                channels, gates = np.split(x[token], [shape.channels])
                gates, alone = gates.reshape(len(shape.gate_dims), -1), shape.rule == "convolution"
                inputs = np.vstack([earlier, channels * gates[0] if alone else channels])
                mixed, earlier = (inputs * convolution).sum(axis=0) + bias, inputs[1:]
                result[token] = mixed * gates[1] if alone else self._recur(shape, matrices, mixed, gates, *by_head)
                for slot, stop in (("state_to", "state_end"), ("snapshot", "snapshot_end")):
                    if span[slot] != NULL_SLOT and span[stop] == end:
                        state[span[slot]] = matrices.copy(), earlier
        return result

    def _recur(self, shape, matrices, mixed, gates, rate, step_bias, skip):
        queries_and_keys, values = np.split(ACTIVATIONS["silu"](mixed), [-shape.outputs])
        pairs, steps = queries_and_keys.reshape(2, shape.key_heads, -1), np.log1p(np.exp(gates[-1] + step_bias))
        answers = []
        for head, (s, v) in enumerate(zip(matrices, np.split(values, shape.value_heads), strict=True)):
            q, k = pairs[:, head * shape.key_heads // shape.value_heads]
            s *= np.exp(-rate[head] * steps[head])
            if shape.rule == "mamba":
                s += np.outer(k, v) * steps[head]
                answers.append(q @ s + skip[head] * v)
            else:
                q, k = q / np.sqrt(q @ q + 1e-6), k / np.sqrt(k @ k + 1e-6)
                s += np.outer(k, v - k @ s) * sigmoid(gates[0, head])
                answers.append(q @ s / np.sqrt(shape.key_dim))
        return np.concatenate(answers)

    def route(self, logits, routing):
        choices = []
        for token, row in enumerate(logits):
            probabilities = sigmoid(row) if routing.sigmoid else np.exp(log_softmax(row))
            scores = probabilities + (0 if routing.correction is None else routing.correction[0])
            groups = np.arange(len(row)).reshape(routing.groups, -1)
            merits = np.sort(scores[groups])[:, -2:].sum(axis=1)
            candidates = np.sort(groups[best(merits, routing.top_groups)], axis=None)
            experts = candidates[best(scores[candidates], routing.top)]
            total = max(probabilities[experts].sum(), routing.floor) if routing.normalize else 1
            choices += [(e, token, rank, probabilities[e] / total * routing.scale) for rank, e in enumerate(experts)]
        ranks = [np.array([token if r == rank else -1 for _, token, r, _ in choices]) for rank in range(routing.top)]
        return SimpleNamespace(choices=choices, ranks=ranks)

    def experts(self, x, routes, weights):
        return np.array([w * self._mlp(x[t], *weights.matrices[e], weights.gating) for e, t, _, w in routes.choices])

    def _mlp(self, x, gate, up, down, gating):
        g, u = self.linear(x, gate), self.linear(x, up)
        if gating.limit is None:
            return self.linear(self.gate(g, u, gating.activation), down)
        g = g.clip(max=gating.limit)
        return self.linear(g * sigmoid(1.702 * g) * (u.clip(-gating.limit, gating.limit) + 1), down)

    def zip_add(self, accumulator, rows, index):
        accumulator[index[index >= 0]] += rows[index >= 0]
        return accumulator

    def split(self, x, rows):
        return np.split(x, range(rows, len(x), rows))

    def join(self, pieces):
        return np.concatenate(pieces)

    def sample(self, logits, batch):
        rows = [self._pick(row, record, batch) for row, record in zip(logits, batch.picks, strict=False)]
        places = batch.picks["candidates"][: len(rows), None] + np.arange(batch.most_candidates)
        tokens = batch.heap[places].clip(0, logits.shape[1] - 1)
        scores = [log_softmax(row)[candidates] for row, candidates in zip(logits, tokens, strict=False)]
        return Picks(*map(np.array, zip(*rows, strict=True)), np.array(scores))

    def _pick(self, logits, record, batch):
        def listed(name):
            return batch.heap[record[name] :][: record[f"{name}_length"]].tolist()

        vocabulary = np.arange(batch.capacity.vocabulary)
        mask = np.ones(len(vocabulary), bool)
        if record["mask"] != NO_MASK:
            mask = (batch.heap[record["mask"] + vocabulary // 32] >> vocabulary % 32) & 1 == 1
        names = ("repetition_penalty", "presence_penalty", "frequency_penalty", "prompt_length")
        biases = zip(
            listed("biased"), batch.heap[record["biased"] + record["biased_length"] :].view("f4"), strict=False
        )
        lists = {"held_tokens": listed("held"), "held_until": 2**31, "logit_bias": biases}
        sampler = Sampler(**{name: record[name].item() for name in names}, **lists)
        allowed, logprobs = allowed_logits(logits, sampler, listed("history"), mask), log_softmax(logits)
        top = np.argsort(-logprobs[vocabulary], kind="stable")[:MAX_TOP_LOGPROBS]
        source = logits if record["entropy"] == Entropy.MODEL else allowed / (float(record["temperature"]) or 1)
        token = allowed.argmax() if np.isfinite(allowed.max()) else NO_TOKEN
        return token, logprobs[token], logprobs[record["given"]], entropy(source), top, logprobs[top]
