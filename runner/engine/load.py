"""Builds a warm runner from settings: loads the weights, sizes the step and the cache, and runs a first step."""

from dataclasses import replace

from loguru import logger

from ...models.load import load_model
from ...ops import Backend
from ..settings.engine import CacheSettings, LoggingSettings, PrefillSettings, SchedulerSettings
from ..settings.model import ModelSettings
from ..settings.sampling import SamplingParams
from ..text.tokenizer import Tokenizer
from .drafting import Speculation
from .executor import Executor
from .model_info import ModelInfo
from .profiler import Profiler
from .request import Request
from .runner import Runner
from .scheduler import Scheduler
from .sizing import block_pool, cache_bytes, default_batch, fit_to_states, image_budget, step_budget, step_capacity
from .statistics import Statistics


def load_runner(
    backend: Backend,
    model: ModelSettings,
    scheduler: SchedulerSettings,
    cache: CacheSettings,
    prefill: PrefillSettings,
    speculation: Speculation | None,
    logging: LoggingSettings,
) -> Runner:
    """The default `runner._target_`. Raises SetupError if the model, the speculation or the cache cannot be used."""
    backend.info.require_quantization("model", model.quantization)
    backend.info.require_quantization("speculation", speculation.quantization if speculation else None)
    checkpoint = model.open()
    if checkpoint.embedder:
        speculation = None
        if not checkpoint.embedder.splits:  # its vector depends on all positions at once
            cache, prefill = replace(cache, prefix=False), replace(prefill, chunked=False)
    precision = cache.applied_to(model.precision())
    if speculation:
        speculation.check(checkpoint)
    tokenizer, adapters = Tokenizer(checkpoint), model.open_adapters(checkpoint)
    target = load_model(
        checkpoint, backend, precision, model.context_length(checkpoint), model.moe_subbatch_rows, adapters
    )
    tile_tokens, uncut_tokens = image_budget(checkpoint.vision, target)
    if target.tower:
        target.tower.allocate(tile_tokens + 1)
    drafter = speculation.load(backend, checkpoint, target, precision) if speculation else None
    start_token = target.encoder.start_token if target.encoder else None
    info = ModelInfo.of(checkpoint, tokenizer, target.max_length)
    info = replace(info, start_token=start_token, adapters=adapters.named)
    checkpoint.check_unchanged()

    free, on_host = backend.free_memory(), backend.info.on_host
    groups = [target.cache_groups, *(drafter.cache_groups if drafter else ())]
    asked = step_budget(scheduler, cache, prefill, drafter, default_batch(backend, target, free))
    asked = replace(asked, tile_tokens=tile_tokens, uncut_tokens=uncut_tokens)
    budget = fit_to_states(asked, target, groups, free)
    capacity = step_capacity(budget, target, cache.block_size, min(tokenizer.size, target.vocab_size))
    pool = block_pool(cache, capacity, target, groups, free, on_host)
    logger.log(
        "DEBUG" if on_host and budget == asked else "INFO",
        "Running with scheduler.max_batch_size={} prefill.chunk_size={} cache.num_blocks={} ({:,} MiB)",
        budget.sequences,
        budget.prompt_tokens,
        pool.size,
        cache_bytes(groups[:1], capacity, pool.size) >> 20,
    )

    if drafter:  # first, since the target's step writes hidden states to a draft head's store
        drafter.allocate(capacity, pool.size)
    profiler = Profiler(backend)
    executor = Executor(backend, target, capacity, pool.size, profiler, *pool.group_sizes, copies=True)
    _warm_up(Runner(backend, info, Scheduler(pool.emptied(), budget, Statistics()), executor, profiler))
    if logging.profile:
        profiler.start()
    planner = Scheduler(pool, budget, Statistics())
    return Runner(backend, info, planner, executor, profiler, drafter, logging.entropy_kind, scheduler.overlap)


def _warm_up(runner: Runner) -> None:
    """One real step, through a runner that shares only the executor, and so leaves no trace."""
    runner.add(Request("warm-up", [0, 0], SamplingParams(max_tokens=1, temperature=1.0, logprobs=True), noise_key=0))
    while runner.busy:
        runner.step()
