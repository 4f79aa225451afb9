"""Recurrent layers. Each span has a lane, and all lanes advance together, a token at a time.

    turn      0   1   2   3
    lane 0    a   b   c   d        a to g are the batch's tokens
    lane 1    e   .   .   .        a lane that has ended, or is padding, works on and nothing of it is kept
    lane 2    f   g   .   .

Only the number of turns depends on the spans' lengths, and no shape does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..scan import ScanShape
from .activations import activated, softplus
from .layout import Lanes
from .memory import Memory, Tensor, paddle
from .tensors import where


@dataclass(frozen=True)
class State:
    """The null slot is never written, and so stays zero. What no slot is to keep goes to a spare one, the last."""

    parts: Sequence[Tensor]  # each [slots + 1, width]: the matrices, if any; the convolution's inputs, the oldest first

    @property
    def spare(self) -> int:
        return self.parts[0].shape[0] - 1

    def read(self, slots: Tensor) -> list[Tensor]:
        return [paddle.index_select(part, slots) for part in self.parts]

    def write(self, slots: Tensor, values: Sequence[Tensor]) -> None:
        for part, rows in zip(self.parts, values, strict=True):
            paddle.index_put_(part, (slots,), rows)


@dataclass(frozen=True)
class Scan:
    shape: ScanShape
    convolution: Tensor  # [taps, channels]
    bias: Tensor
    rate: Tensor
    step_bias: Tensor
    skip: Tensor

    def convolved(self, inputs: Tensor) -> Tensor:
        """From [lanes, taps × channels] to [lanes, channels]."""
        return (inputs.reshape([-1, *self.convolution.shape]) * self.convolution).sum(axis=1) + self.bias

    def advanced(self, matrices: Tensor, convolved: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Each lane's matrices after one more token, and that token's result."""
        shape, lanes = self.shape, matrices.shape[0]
        q, k, v = self._by_value_head(activated(convolved, "silu"))
        step = softplus(gates[:, -shape.value_heads :] + self.step_bias)
        s = matrices.reshape([-1, shape.key_dim, shape.value_dim]) * paddle.exp(-self.rate * step).reshape([-1, 1, 1])
        if shape.rule == "delta":
            q, k = (x * paddle.rsqrt((x * x).sum(axis=2, keepdim=True) + 1e-6) for x in (q, k))
            strength = paddle.nn.functional.sigmoid(gates[:, : shape.value_heads]).reshape([-1, 1, 1])
            s = s + k.reshape([-1, shape.key_dim, 1]) * ((v - paddle.matmul(k, s)) * strength)
            out = paddle.matmul(q, s) * shape.key_dim**-0.5
        else:
            s = s + k.reshape([-1, shape.key_dim, 1]) * (v * step.reshape([-1, 1, 1]))
            out = paddle.matmul(q, s) + v * self.skip.expand(step.shape).reshape([-1, 1, 1])
        return s.reshape([lanes, -1]), out.reshape([lanes, -1])

    def _by_value_head(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each value head's query, key and value, as [lanes × value_heads, 1, width]."""
        shape, width = self.shape, self.shape.key_heads * self.shape.key_dim

        def shared(channels: Tensor) -> Tensor:
            heads = channels.reshape([-1, 1, shape.key_dim])
            heads = heads.expand([heads.shape[0], shape.value_heads // shape.key_heads, shape.key_dim])
            return heads.reshape([-1, 1, shape.key_dim])

        values = mixed[:, 2 * width :].reshape([-1, 1, shape.value_dim])
        return shared(mixed[:, :width]), shared(mixed[:, width : 2 * width]), values


def scan(memory: Memory, x: Tensor, layer: Scan, state: State, lanes: Lanes) -> Tensor:
    shape, tokens = layer.shape, x.shape[0]
    channels, gates = x[:, : shape.channels], x[:, shape.channels :]
    if shape.rule == "convolution":
        channels = channels * gates[:, : shape.channels]
    result = memory.full([tokens + 1, shape.outputs], 0)  # with a spare row, for idle lanes

    *matrices, inputs = state.read(lanes.state_from)
    done, one = memory.full([lanes.count], 0, "int32"), memory.full([1], 1, "int32")
    for turn in range(1, lanes.turns + 1):
        live, rows, done = done < lanes.lengths, lanes.firsts + done, done + one
        read = where(memory, live, rows, 0)
        inputs = paddle.concat([inputs, paddle.index_select(channels, read)], axis=1)
        out, inputs = layer.convolved(inputs), inputs[:, shape.channels :]
        if matrices:
            matrices[0], out = layer.advanced(matrices[0], out, paddle.index_select(gates, read))
        paddle.index_put_(result, (where(memory, live, rows, tokens),), out)
        for saving in lanes.savings:
            if turn in saving.turns:
                state.write(where(memory, saving.after == done, saving.slots, state.spare), [*matrices, inputs])
    return result[:tokens] if matrices else result[:tokens] * gates[:, shape.channels :]
