"""How large a step and the cache are, from the settings, the device, the model and the memory that it leaves free."""

from ...models.model import EncoderDecoder, Model
from ...ops import Accelerator, Appetite, Backend, Capacity, SetupError
from .blocks import BlockPool
from .drafting import Drafter
from .scheduler import Budget
from .settings import CacheSettings, PrefillSettings, SchedulerSettings

SCORED_PICKS = 256  # rows of logits in one step, beyond one for each sequence
RETAINED_BYTES = 192 << 20  # of idle prefix blocks, beyond which a pool in the host's memory touches no new page
_WORKSPACE_BYTES_PER_TOKEN = 256 << 10  # about ten float32 activations of a model 8 billion parameters large
_USABLE_MEMORY = 0.9
_WORKSPACE_SHARE = 0.1  # of the free memory, that a chosen step may take for its activations, and again for logits
_SHORT_SEQUENCE = 256  # tokens: a chosen batch has no more sequences than the cache could hold of this length


def fitted_appetite(backend: Backend, model: Model, free: int) -> Appetite:
    """What the device would like, halved until this model leaves room for it, but never below a processor's."""
    least = Appetite()
    sequences, tokens = backend.appetite if isinstance(backend, Accelerator) else least
    logit_bytes = 5 * 4 * model.token_rows  # for a sequence and its drafts
    most = min(free / (_SHORT_SEQUENCE * model.cache_bytes_per_token), _WORKSPACE_SHARE * free / logit_bytes)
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
    chosen: Appetite,
) -> Budget:
    sequences, tokens = scheduler.max_batch_size or chosen.sequences, prefill.chunk_size or chosen.prompt_tokens
    # Drafts are seldom all long at once, and each of their tokens needs a row of logits.
    drafts = min(sequences * drafter.longest_draft, max(2 * SCORED_PICKS, 4 * sequences)) if drafter else 0
    return Budget(sequences, tokens, max(SCORED_PICKS, drafts), prefill.chunked, cache.block_ratio)


def step_capacity(budget: Budget, model: Model, block_size: int, vocabulary: int) -> Capacity:
    prompt_tokens = min(budget.prompt_tokens, budget.sequences * model.max_length)
    if not budget.chunked or isinstance(model, EncoderDecoder):
        prompt_tokens = max(prompt_tokens, model.max_length)
    picks = budget.sequences + budget.extra_picks
    return Capacity(prompt_tokens + picks, budget.sequences, picks, model.max_length, block_size, vocabulary)


def block_pool(
    cache: CacheSettings, capacity: Capacity, model: Model, drafter: Drafter | None, free: int, on_host: bool
) -> BlockPool:
    token_bytes = model.cache_bytes_per_token + (drafter.cache_bytes_per_token if drafter else 0)
    block_bytes = token_bytes * cache.block_size
    if cache.num_blocks is not None:
        if cache.num_blocks * block_bytes > free:
            raise SetupError(
                f"cache.num_blocks is {cache.num_blocks}, which takes {cache.num_blocks * block_bytes >> 20} MiB, but"
                f" {free >> 20} MiB are free: lower it, or set it to null."
            )
        return BlockPool(cache.num_blocks, cache.block_size, cache.prefix)

    workspace = capacity.tokens * _WORKSPACE_BYTES_PER_TOKEN + 2 * capacity.picks * model.token_rows * 4
    affordable = int(_USABLE_MEMORY * free - min(workspace, free / 2)) // block_bytes
    if affordable < 1:
        raise SetupError(
            f"Only {free >> 20} MiB are free once the weights are loaded, which leaves no room for the cache:"
            " free some memory, or use a smaller model or model.quantization=int8."
        )
    contexts = capacity.spans * (2 if isinstance(model, EncoderDecoder) else 1)
    size = min(affordable, contexts * -(-model.max_length // cache.block_size))
    return BlockPool(size, cache.block_size, cache.prefix, RETAINED_BYTES // block_bytes if on_host else None)
