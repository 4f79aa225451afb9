"""Builds a warm runner from settings: loads the weights, sizes the step and the cache, and runs a first step."""

from dataclasses import replace
from functools import partial

from loguru import logger

from ...models.load import load_model
from ...models.model import Model
from ...ops import Appetite, Backend, Capacity
from ...ops.errors import OutOfMemory
from ..settings.engine import BLOCK_SIZES, CacheSettings, LoggingSettings, PrefillSettings, SchedulerSettings
from ..settings.model import ModelSettings
from ..settings.sampling import SamplingParams
from ..text.tokenizer import Tokenizer
from .drafting import Drafter, Speculation
from .executor import Executor
from .model_info import ModelInfo
from .profiler import Profiler
from .request import Request
from .runner import Runner
from .scheduler import Scheduler
from .sizing import (
    block_pool,
    cache_bytes,
    default_batch,
    estimated_room,
    fit_to_measured,
    fit_to_states,
    image_budget,
    step_budget,
    step_capacity,
)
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
    vocabulary = min(tokenizer.size, target.vocab_size)
    capacity_of = partial(step_capacity, model=target, block_size=cache.block_size, vocabulary=vocabulary)
    largest = step_capacity(asked, target, min(BLOCK_SIZES), target.vocab_size)
    budget = fit_to_states(asked, groups, estimated_room(largest, target, free))
    if backend.info.preallocates:
        logger.info("Compiling the kernels that Triton's cache lacks, and measuring a step's memory")
        least = Appetite(
            scheduler.max_batch_size or Appetite().sequences, prefill.chunk_size or Appetite().prompt_tokens
        )
        budget, room = fit_to_measured(
            budget, least, groups, free, lambda tried: _free_beside_steps(backend, target, drafter, capacity_of(tried))
        )
    else:
        room = free if cache.num_blocks else estimated_room(capacity_of(budget), target, free)
    capacity = capacity_of(budget)
    pool = block_pool(cache, capacity, target, groups, room, on_host)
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


def _free_beside_steps(backend: Backend, target: Model, drafter: Drafter | None, capacity: Capacity) -> int:
    """Capture the steps over a cache of one block, and give the memory that is free then: 0 if they do not fit.

    So workspaces, graphs and binaries all count as they really are. The target's step is dropped on return.
    """
    try:
        if drafter:
            drafter.allocate(capacity, 1)
        _executor = Executor(backend, target, capacity, 1, window_blocks=1, copies=True)
    except OutOfMemory:
        return 0
    return backend.free_memory() + (cache_bytes(drafter.cache_groups, capacity, 1) if drafter else 0)


def _warm_up(runner: Runner) -> None:
    """One real step, through a runner that shares only the executor, and so leaves no trace."""
    runner.add(Request("warm-up", [0, 0], SamplingParams(max_tokens=1, temperature=1.0, logprobs=True), noise_key=0))
    while runner.busy:
        runner.step()
