"""Head norms, RoPE, and the write to the KV cache, which is [kv_heads, slots, 2, head_dim]: a key, then its value.

A latent cache, like its rows of `qkv`, has no values.
"""

import triton
import triton.language as tl

from .quantized_cache import encoded
from .records import COORDINATES, INFINITY, POSITION, SLOT, TOKEN_WORDS, WINDOW_SLOT


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,  # [tokens, heads + 2 × kv_heads, head_dim]
    queries: tl.tensor,  # [tokens, heads, head_dim]
    cache: tl.tensor,
    scales: tl.tensor,  # [kv_heads, slots, 2], with `ROUNDING`
    rotary: tl.tensor,  # [positions, TURNED or head_dim]
    axes: tl.tensor,  # with `AXES`: for each pair, the coordinate that it turns by
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    slots: tl.tensor,
    rotates: tl.tensor,
    norms: tl.tensor,
    query_epsilon: tl.tensor,
    key_epsilon: tl.tensor,
    query_programs: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,  # covers `head_dim`
    TURNED: tl.constexpr,  # how many of a head's elements are rotated; 0 for all
    AXES: tl.constexpr,
    WINDOWED: tl.constexpr,
    LATENT: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    """A program takes `HEADS` of the batch's query heads, or else of its key heads with their values."""
    PARTS: tl.constexpr = 1 if LATENT else 2
    of_queries = tl.program_id(0) < query_programs
    first = (tl.program_id(0) - tl.where(of_queries, 0, query_programs)) * HEADS
    per_token = tl.where(of_queries, heads, kv_heads)
    end = tl.load(count) * per_token
    if first >= end:
        return
    each = first + tl.arange(0, HEADS)[:, None]
    token, head, live = (each // per_token).to(tl.int64), (each % per_token).to(tl.int64), each < end
    dims = tl.arange(0, DIM)[None, :]
    inside = live & (dims < head_dim)
    record = tokens + token * TOKEN_WORDS
    width = TURNED if TURNED else head_dim
    if AXES:
        turn = tl.load(record + COORDINATES + tl.load(axes + dims % (width // 2)).to(tl.int32), live, 0)
    else:
        turn = tl.load(record + POSITION, live, 0)
    angles = rotary + turn.to(tl.int64) * width
    starts = qkv + (token * (heads + PARTS * kv_heads) + tl.where(of_queries, 0, heads) + head) * head_dim

    if of_queries:
        query = _turned(starts, dims, inside, head_dim, query_norm, query_epsilon, norms, angles, rotates, TURNED)
        tl.store(queries + each.to(tl.int64) * head_dim + dims, query.to(queries.dtype.element_ty), inside)
    else:
        key = _turned(starts, dims, inside, head_dim, key_norm, key_epsilon, norms, angles, rotates, TURNED)
        value = key if LATENT else tl.load(starts + kv_heads * head_dim + dims, inside, 0.0)
        place = (head * slots + tl.load(record + (WINDOW_SLOT if WINDOWED else SLOT), live, 0)) * PARTS
        # Attention gives an unseen position a weight of zero, but zero times NaN is NaN. So a value that is not finite
        # is stored as zeros under a key of NaNs, which spoils exactly the queries that see it.
        if ROUNDING:
            key, key_scale = encoded(key, ROUNDING)
            value, value_scale = encoded(value, ROUNDING)
            spoiled = value_scale != value_scale
            tl.store(scales + place, tl.where(spoiled, float("nan"), key_scale), live)
            if not LATENT:
                tl.store(scales + place + 1, tl.where(spoiled, 0.0, value_scale), live)
        else:
            value = value.to(cache.dtype.element_ty).to(tl.float32)
            spoiled = tl.max(tl.where(tl.abs(value) < INFINITY, 0, 1), 1)[:, None] != 0
            key, value = tl.where(spoiled, float("nan"), key), tl.where(spoiled, 0.0, value)
        slot = cache + place * head_dim + dims
        tl.store(slot, key.to(cache.dtype.element_ty), inside)
        if not LATENT:
            tl.store(slot + head_dim, value.to(cache.dtype.element_ty), inside)


@triton.jit
def _turned(
    starts: tl.tensor,
    dims: tl.tensor,
    inside: tl.tensor,
    head_dim: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    norms: tl.tensor,
    angles: tl.tensor,
    rotates: tl.tensor,
    TURNED: tl.constexpr = 0,
) -> tl.tensor:
    """The heads at `starts`, normed and rotated. Each element loads its partner in the other half for itself."""
    half = (TURNED if TURNED else head_dim) // 2
    first_half, exists = dims < half, dims < head_dim
    opposite = tl.where(first_half, dims + half, dims - half)
    own = tl.load(starts + dims, inside, 0.0)
    partner = tl.load(starts + opposite, inside, 0.0)
    if norms != 0:
        inverse = tl.rsqrt(tl.sum(own * own, 1) / head_dim + epsilon)[:, None]
        own = own * inverse * tl.load(weight + dims, exists, 0.0)
        partner = partner * inverse * tl.load(weight + opposite, exists, 0.0)
    if rotates != 0:
        pair = tl.minimum(dims, opposite)
        turning = inside & (dims < TURNED) if TURNED else inside
        cosine = tl.load(angles + pair, turning, 0.0)
        sine = tl.load(angles + half + pair, turning, 0.0)
        turned = own * cosine + partner * tl.where(first_half, -sine, sine)
        own = tl.where(dims < TURNED, turned, own) if TURNED else turned
    return own
