"""Norming and rotating heads, and writing them to the cache: [kv_heads, slots, 2, head_dim], a key then its value."""

import triton
import triton.language as tl

from .records import INFINITY, POSITION, SLOT, TOKEN_WORDS


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,  # [tokens, heads + 2 × kv_heads, head_dim]
    queries: tl.tensor,  # [tokens, heads, head_dim]
    cache: tl.tensor,
    rotary: tl.tensor,  # [positions, head_dim]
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
    HEADS: tl.constexpr,
    DIM: tl.constexpr,  # covers `head_dim`
) -> None:
    """One program for a token and `HEADS` of its query heads, or of its key and value heads."""
    token = tl.program_id(0).to(tl.int64)
    if token >= tl.load(count):
        return
    record = tokens + token * TOKEN_WORDS
    angles = rotary + tl.load(record + POSITION).to(tl.int64) * head_dim
    row = qkv + token * (heads + 2 * kv_heads) * head_dim
    part = tl.program_id(1) - tl.cdiv(heads, HEADS)
    dims = tl.arange(0, DIM)[None, :]

    if part < 0:
        each = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
        inside = (each < heads) & (dims < head_dim)
        query = _turned(
            row + each * head_dim, dims, inside, head_dim, query_norm, query_epsilon, norms, angles, rotates
        )
        tl.store(queries + (token * heads + each) * head_dim + dims, query.to(queries.dtype.element_ty), inside)
    else:
        each = part * HEADS + tl.arange(0, HEADS)[:, None]
        inside = (each < kv_heads) & (dims < head_dim)
        starts = row + (heads + each) * head_dim
        key = _turned(starts, dims, inside, head_dim, key_norm, key_epsilon, norms, angles, rotates)
        value = tl.load(starts + kv_heads * head_dim + dims, inside, 0.0).to(cache.dtype.element_ty).to(tl.float32)
        # Attention gives an unseen position a weight of zero, but zero times NaN is NaN. So a value that is not finite
        # is stored as zeros under a key of NaNs, which spoils exactly the queries that see it.
        spoiled = tl.max(tl.where(tl.abs(value) < INFINITY, 0, 1), 1)[:, None] != 0
        slot = cache + (each.to(tl.int64) * slots + tl.load(record + SLOT)) * 2 * head_dim + dims
        tl.store(slot, tl.where(spoiled, float("nan"), key).to(cache.dtype.element_ty), inside)
        tl.store(slot + head_dim, tl.where(spoiled, 0.0, value).to(cache.dtype.element_ty), inside)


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
) -> tl.tensor:
    """The heads at `starts`, normed and rotated. Each element loads its partner in the other half for itself."""
    half = head_dim // 2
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
        cosine = tl.load(angles + pair, exists, 0.0)
        sine = tl.load(angles + half + pair, exists, 0.0)
        own = own * cosine + partner * tl.where(first_half, -sine, sine)
    return own
