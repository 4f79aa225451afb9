"""Builds a warm runner from settings: loads the weights, sizes the step and the cache, and runs a first step."""

from loguru import logger

from ...models.load import load_model
from ...models.model import EncoderDecoder, Model
from ...models.settings import ModelSettings
from ...ops import Backend, Capacity, SetupError
from ..text.grammar import Grammars
from ..text.tokenizer import Tokenizer
from .blocks import BlockPool
from .drafting import Drafter, Speculation
from .executor import Executor
from .language import Language
from .profiler import Profiler
from .request import Request, SamplingParams
from .runner import Runner
from .scheduler import Budget, Scheduler
from .settings import CacheSettings, LoggingSettings, PrefillSettings, SchedulerSettings
from .statistics import Statistics

SCORED_PICKS = 256  # rows of logits in one step, beyond one for each sequence
RETAINED_BYTES = 192 << 20  # of idle prefix blocks, beyond which a pool sized from free memory touches no new page
_WORKSPACE_BYTES_PER_TOKEN = 256 << 10  # about ten float32 activations of a model 8 billion parameters large
_USABLE_MEMORY = 0.9


def load_runner(
    backend: Backend,
    model: ModelSettings,
    scheduler: SchedulerSettings,
    cache: CacheSettings,
    prefill: PrefillSettings,
    speculation: Speculation | None,
    logging: LoggingSettings,
) -> Runner:
    """Raises SetupError if the model, the speculation method or the cache cannot be used."""
    checkpoint = model.open()
    precision = model.precision(checkpoint)
    if speculation:
        speculation.check(checkpoint)
    tokenizer = Tokenizer(checkpoint)
    target = load_model(checkpoint, backend, precision, model.context_length(checkpoint), model.moe_subbatch_rows)
    drafter = speculation.load(backend, checkpoint, target, precision) if speculation else None

    vocabulary = min(tokenizer.size, target.token_rows)
    budget = _budget(scheduler, cache, prefill, drafter)
    capacity = _capacity(budget, target, cache.block_size, vocabulary)
    pool = _pool(cache, capacity, target, drafter, backend.free_memory())
    profiler = Profiler(backend)
    executor = Executor(backend, target, capacity, pool.size, profiler)
    end_tokens = list(checkpoint.end_tokens)
    grammars = Grammars(tokenizer, vocabulary, end_tokens)
    start_token = target.start_token if isinstance(target, EncoderDecoder) else None
    language = Language(tokenizer, grammars, end_tokens, target.token_rows, target.max_length, start_token)

    _warm_up(Runner(backend, language, Scheduler(pool.emptied(), budget, Statistics()), executor, profiler))
    if drafter:
        drafter.allocate(capacity, pool.size)
    if logging.profile:
        profiler.start()
    planner = Scheduler(pool, budget, Statistics())
    return Runner(backend, language, planner, executor, profiler, drafter, logging.entropy_kind)


def _budget(
    scheduler: SchedulerSettings, cache: CacheSettings, prefill: PrefillSettings, drafter: Drafter | None
) -> Budget:
    sequences = scheduler.max_batch_size
    # Drafts are seldom all long at once, and each of their tokens needs a row of logits.
    drafts = min(sequences * drafter.longest_draft, max(2 * SCORED_PICKS, 4 * sequences)) if drafter else 0
    return Budget(sequences, prefill.chunk_size, max(SCORED_PICKS, drafts), prefill.chunked, cache.block_ratio)


def _capacity(budget: Budget, model: Model, block_size: int, vocabulary: int) -> Capacity:
    prompt_tokens = min(budget.prompt_tokens, budget.sequences * model.max_length)
    if not budget.chunked or isinstance(model, EncoderDecoder):
        prompt_tokens = max(prompt_tokens, model.max_length)
    picks = budget.sequences + budget.extra_picks
    return Capacity(prompt_tokens + picks, budget.sequences, picks, model.max_length, block_size, vocabulary)


def _pool(cache: CacheSettings, capacity: Capacity, model: Model, drafter: Drafter | None, free: int) -> BlockPool:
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
    logger.debug("The cache has {} blocks of {} tokens ({} MiB)", size, cache.block_size, size * block_bytes >> 20)
    return BlockPool(size, cache.block_size, cache.prefix, retained=RETAINED_BYTES // block_bytes)


def _warm_up(runner: Runner) -> None:
    """One real step, through a runner that shares only the executor, and so leaves no trace."""
    runner.add(Request("warm-up", [0, 0], SamplingParams(max_tokens=1, temperature=1.0, logprobs=True)))
    while runner.busy:
        runner.step()
