"""How large a step and the cache are, from the settings, the device, the model and the memory that it leaves free."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...models.model import CacheGroups, Model
from ...models.vision.vision import Vision
from ...ops import Appetite, Backend, Capacity, SetupError
from ..settings.engine import CacheSettings, PrefillSettings, SchedulerSettings
from .cache.blocks import BlockPool
from .cache.states import StatePool
from .cache.windows import WindowPool, blocks_in_sight
from .drafting import Drafter
from .scheduler import Budget

SCORED_PICKS = 256  # rows of logits in one step, beyond one for each sequence
RETAINED_BYTES = 192 << 20  # of idle cached blocks: beyond that, a pool on the host recycles them before new pages
_WORKSPACE_BYTES_PER_TOKEN = 256 << 10  # about ten float32 activations of a model 8 billion parameters large
_WORKSPACE_BYTES_PER_POSITION = 6 << 10  # of the context: attention's partial sums, for 32 heads of 512 and of 256
_TILE_BYTES = 128 << 20  # of encoded image tiles, which rows that ask about the same image find again
_USABLE_MEMORY = 0.9  # where the workspace is estimated
# Where it is measured, this stays free: a GiB for the driver, and the rest for rounding each layer's cache up to pages.
RESERVED_BYTES = 3 << 29
_WORKSPACE_SHARE = 0.1  # of the free memory, that a default step may take for its activations, and again for logits
_SHORT_SEQUENCE = 256  # tokens: a default batch has no more sequences than the cache could hold of this length
_STATE_SHARE = 2 / 3  # of the memory for caches, that slots of recurrent state may take


def default_batch(backend: Backend, model: Model, free: int) -> Appetite:
    """The batch that the device prefers, halved until this model leaves room for it, but never below a small CPU's."""
    least = Appetite()
    sequences, tokens = backend.info.batch_defaults
    logit_bytes = 5 * 4 * model.vocab_size  # for a sequence and its drafts
    sequence_bytes = _SHORT_SEQUENCE * model.cache_groups.bytes_per_token + model.cache_groups.recurrent
    most = min(free / sequence_bytes, _WORKSPACE_SHARE * free / logit_bytes)
    while sequences > max(most, least.sequences):
        sequences //= 2
    while tokens > max(_WORKSPACE_SHARE * free / _WORKSPACE_BYTES_PER_TOKEN, least.prompt_tokens):
        tokens //= 2
    return Appetite(sequences, tokens)


def step_budget(
    scheduler: SchedulerSettings,
    cache: CacheSettings,
    prefill: PrefillSettings,
    drafter: Drafter | None,
    default: Appetite,
) -> Budget:
    """The budget that the settings ask for, with `default` where they are null."""
    sequences, tokens = scheduler.max_batch_size or default.sequences, prefill.chunk_size or default.prompt_tokens
    # Drafts are seldom all long at once, and each of their tokens needs a row of logits.
    drafts = min(sequences * drafter.max_draft_tokens, max(2 * SCORED_PICKS, 4 * sequences)) if drafter else 0
    return Budget(sequences, tokens, max(SCORED_PICKS, drafts), prefill.chunked, cache.block_ratio, tokens)


def image_budget(vision: Vision | None, model: Model) -> tuple[int, int]:
    """`Budget.tile_tokens` and `uncut_tokens`. The cache holds two of the largest tiles, or more up to one context."""
    if not (vision and model.tower):
        return 0, 0
    most = min(vision.most_tokens, model.max_length)
    return max(2 * most, min(model.max_length, _TILE_BYTES // model.tower.bytes_per_slot)), most * vision.both_ways


def estimated_room(capacity: Capacity, model: Model, free: int) -> int:
    """The bytes that are left for caches, once a guess at a step's workspace is set aside."""
    workspace = capacity.tokens * _WORKSPACE_BYTES_PER_TOKEN + 2 * capacity.picks * model.vocab_size * 4
    workspace += 4 * capacity.heap + capacity.length * _WORKSPACE_BYTES_PER_POSITION
    return int(_USABLE_MEMORY * free - min(workspace, free / 2))


def fit_to_measured(
    budget: Budget, least: Appetite, groups: Sequence[CacheGroups], free: int, free_beside: Callable[[Budget], int]
) -> tuple[Budget, int]:
    """The budget and the bytes that it leaves for caches. It is halved, down to `least`, while it leaves under half.

    `free_beside` captures a budget's steps, and gives the memory that is free then.
    """
    while True:
        room, fitted = max(free_beside(budget) - RESERVED_BYTES, 0), budget
        if 2 * room < free - RESERVED_BYTES:
            sequences = min(budget.sequences, max(budget.sequences // 2, least.sequences))
            tokens = max(budget.prompt_tokens // 2, least.prompt_tokens)
            picks = max(budget.extra_picks * sequences // budget.sequences, SCORED_PICKS)
            fitted = replace(
                budget, sequences=sequences, prompt_tokens=tokens, extra_picks=picks, encoder_tokens=tokens
            )
        if fitted == budget and room:
            fitted = fit_to_states(budget, groups, room)
        if fitted == budget:
            return budget, room
        budget = fitted


def fit_to_states(budget: Budget, groups: Sequence[CacheGroups], room: int) -> Budget:
    """The budget, with no more sequences than `room` has memory for recurrent states. `groups` has each model's."""
    slot_bytes = sum(group.recurrent for group in groups)
    fitting = bisect_right(
        range(1, budget.sequences + 1), _STATE_SHARE * room, key=lambda count: _slots(count) * slot_bytes
    )
    return replace(budget, sequences=max(fitting, 1))


def step_capacity(budget: Budget, model: Model, block_size: int, vocabulary: int) -> Capacity:
    """The sizes of the buffers for the largest step that the scheduler can plan within this budget."""
    prompt_tokens = min(budget.prompt_tokens + budget.uncut_tokens, budget.sequences * model.max_length)
    if not budget.chunked or model.encoder:
        prompt_tokens = max(prompt_tokens, model.max_length)
    picks = budget.sequences + budget.extra_picks
    repeated = budget.extra_picks if model.cache_groups.recurrent else 0  # accepted drafts that are computed again
    tokens, images = prompt_tokens + picks + repeated, budget.tile_tokens > 0
    return Capacity(tokens, budget.sequences, picks, model.max_length, block_size, vocabulary, images)


def block_pool(
    cache: CacheSettings, capacity: Capacity, model: Model, groups: Sequence[CacheGroups], room: int, on_host: bool
) -> BlockPool:
    """The target's pool: `cache.num_blocks`, or else the most blocks that fit. Each draft model gets as many.

    `groups` has the target's and then each draft model's. `room` is the bytes that all their caches may take.
    """
    contexts = capacity.spans * (2 if model.encoder else 1)
    sizes = range(1, (cache.num_blocks or contexts * -(-model.max_length // cache.block_size)) + 1)
    size = bisect_right(sizes, room, key=lambda blocks: cache_bytes(groups, capacity, blocks))
    if size < 1:
        raise SetupError(
            f"The weights and a step of {capacity.spans} sequences and {capacity.tokens} tokens leave no room for the"
            " cache: free some memory, lower scheduler.max_batch_size and prefill.chunk_size if they are set, or use a"
            " smaller model or model.quantization=int8 or int4."
            + ("" if on_host else " device.parallel shares a model among several devices.")
        )
    if cache.num_blocks is not None:
        if size < cache.num_blocks:
            raise SetupError(
                f"cache.num_blocks is {cache.num_blocks}, which takes"
                f" {cache_bytes(groups, capacity, cache.num_blocks) >> 20} MiB, but {room >> 20} MiB are free:"
                f" lower it to {size}, or set it to null."
            )
        return new_pool(groups[0], capacity, size, cache.prefix, None, on_host, partial_hits=True)
    block_bytes = max(sum(group.paged for group in groups), 1) * cache.block_size
    retained = RETAINED_BYTES // block_bytes if on_host else None
    return new_pool(groups[0], capacity, size, cache.prefix, retained, on_host, partial_hits=True)


def new_pool(
    groups: CacheGroups,
    capacity: Capacity,
    blocks: int,
    prefix: bool,
    retained: int | None,
    thrifty: bool,
    partial_hits: bool = False,
) -> BlockPool:
    """A pool of `blocks`, with the sliding-window blocks and state slots that go with that many.

    `retained` limits the idle blocks that it keeps cached, and then its windows get such a limit too. A `thrifty` pool
    also keeps few idle snapshots of state.
    """
    size, windows, states = capacity.block_size, None, None
    if groups.windowed:
        idle = max(RETAINED_BYTES // (groups.windowed * size), 2 * blocks_in_sight(groups.window, size))
        count = _window_blocks(groups, capacity, blocks)
        windows = WindowPool(count, size, groups.window, None if retained is None else idle)
    if groups.recurrent:
        idle = max(RETAINED_BYTES // groups.recurrent, 1)
        states = StatePool(_slots(capacity.spans), size, idle if thrifty else None)
    return BlockPool(blocks, size, prefix, retained, windows, states, partial_hits)


def cache_bytes(groups: Sequence[CacheGroups], capacity: Capacity, blocks: int) -> int:
    """The memory that the caches take, if each model has a pool of `blocks`."""
    return sum(
        (group.paged * blocks + group.windowed * _window_blocks(group, capacity, blocks)) * capacity.block_size
        + group.recurrent * _slots(capacity.spans)
        for group in groups
    )


def _window_blocks(groups: CacheGroups, capacity: Capacity, blocks: int) -> int:
    """How many sliding-window blocks go with a pool of `blocks`: a window for each sequence, and a step's tokens.

    A small pool gets fewer. Short sequences could use as many as `blocks`, but one long sequence needs few of them and
    many of the others, so the windows give up the memory for one full context.
    """
    size = capacity.block_size
    window, step = blocks_in_sight(groups.window, size), -(-capacity.tokens // size)
    shared = max(window + step, blocks - capacity.length // size, blocks // 4)
    return min(blocks, capacity.spans * (window + 1) + step, shared)


def _slots(sequences: int) -> int:
    """A slot of state for each sequence, and spares for snapshots and for sequences that start during a step."""
    return sequences + max(sequences // 2, 2)
