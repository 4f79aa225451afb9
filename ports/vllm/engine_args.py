"""The keywords of vLLM's `LLM`, each of which is translated, passed over because it only tunes, or refused."""

from typing import Any

from ..models.checkpoints.checkpoint import open_source
from ..ops.devices import count_accelerators
from .refusal import Refusal, refuse_unless_off

# Speed, memory, logs and limits: none bears on an answer here, and paddlewheel chooses its own.
_TUNING = frozenset(
    """
    async_scheduling attention_backend attention_config block_size compilation_config cpu_offload_gb
    cudagraph_capture_sizes data_parallel_size disable_async_output_proc disable_cascade_attn disable_custom_all_reduce
    disable_hybrid_kv_cache_manager disable_log_stats distributed_executor_backend enable_chunked_prefill enable_dbo
    enable_eplb enable_expert_parallel enable_flashinfer_autotune enable_lora enable_prefix_caching enable_sleep_mode
    enforce_eager fully_sharded_loras gpu_memory_utilization guided_decoding_backend kernel_config
    kv_cache_memory_bytes kv_offloading_backend kv_offloading_size language_model_only limit_mm_per_prompt
    linear_backend log_level long_prefill_token_threshold max_cpu_loras max_cudagraph_capture_size max_logprobs
    max_lora_rank max_loras max_num_batched_tokens max_num_seqs max_parallel_loading_workers max_seq_len_to_capture
    mm_processor_cache_gb moe_backend num_gpu_blocks_override num_scheduler_steps numa_bind
    offload_group_size offload_num_in_group offload_params offload_prefetch_step optimization_level performance_mode
    pipeline_parallel_size preemption_mode prefix_caching_hash_algo profiler_config safetensors_load_strategy
    scheduling_policy served_model_name skip_mm_profiling skip_tokenizer_init spec_method spec_model spec_tokens
    speculative_config swap_space trust_remote_code use_tqdm_on_load
    """.split()  # noqa: SIM905
)
_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("runner", "task"), ("auto", "generate", "pooling", "embed", "classify", "score")),
    **dict.fromkeys(("config_format", "model_impl", "lora_dtype", "device"), ("auto",)),
    **dict.fromkeys(("disable_sliding_window", "enable_prompt_embeds", "enable_return_routed_experts"), (False,)),
    "convert": ("auto", "classify"),
    "tokenizer_mode": ("auto", "hf", "slow"),
    "load_format": ("auto", "hf", "safetensors", "gguf"),
    "logprobs_mode": ("raw_logprobs",),
    "hf_token": (True,),  # the one that is saved, or in HF_TOKEN
}
_QWEN3_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}
_DTYPES = {"auto": "auto", "bfloat16": "bfloat16", "float32": "float32", "float": "float32"}
_CACHE_DTYPES = {"auto": "auto", "bfloat16": "auto", "fp8": "fp8", "fp8_e4m3": "fp8", "int8_per_token_head": "int8"}
_SAMPLING_DEFAULTS = (
    *("temperature", "top_k", "top_p", "min_p", "max_new_tokens", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def our_keywords(model: str, options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `paddlewheel.LLM` that give the same answers."""
    rest = {name: value for name, value in options.items() if name not in _TUNING and value is not None}
    revision, length = rest.pop("revision", None), rest.pop("max_model_len", None)
    tokenizer = rest.pop("tokenizer", model)
    ours = {
        "revision": revision,
        "tokenizer": None if tokenizer == model else tokenizer,
        "image_tokens": rest.pop("image_tokens", None),
        "parallel": _parallel(rest.pop("tensor_parallel_size", 1)),
        "max_length": None if length in (-1, "auto") else length,
        "dtype": _translated("dtype", rest.pop("dtype", "auto"), _DTYPES),
        "cache_dtype": _translated("kv_cache_dtype", rest.pop("kv_cache_dtype", "auto"), _CACHE_DTYPES),
        "reranker": _reranker(rest.pop("hf_overrides", {})),
        "quantization": _quantization(rest.pop("quantization", None), model, revision),
    }
    refuse_unless_off(rest, _OFF | {"tokenizer_revision": (revision,) if tokenizer == model else (None,)})
    return {name: value for name, value in ours.items() if value not in (None, "auto")}


def take_reasoning_parser(options: dict[str, Any]) -> bool:
    """Pop the options of a reasoning parser, and tell if one is named: structured outputs then wait for thinking."""
    config = options.pop("structured_outputs_config", None) or {}
    config = dict(config if isinstance(config, dict) else vars(config))
    named = {options.pop("reasoning_parser", None), config.pop("reasoning_parser", None)}
    config.pop("backend", None)
    refuse_unless_off(config, dict.fromkeys(config, (False, "")))
    return bool(named - {None, "", "none"})


def sampling_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    """What vLLM takes from a checkpoint, for a call that brings no parameters at all."""
    given = {key: generation_config[key] for key in _SAMPLING_DEFAULTS if generation_config.get(key) is not None}
    return {"max_tokens" if key == "max_new_tokens" else key: value for key, value in given.items()}


def _translated(name: str, value: Any, meanings: dict[str, str]) -> str:
    if (meaning := meanings.get(str(value).removeprefix("torch."))) is None:
        raise Refusal.of(name, value, f"Use one of {', '.join(meanings)}.")
    return meaning


def _reranker(overrides: Any) -> str | None:
    """Of `hf_overrides`, those that make Qwen3-Reranker score are honoured. Any model may be shortened without one."""
    rest = dict(overrides) if isinstance(overrides, dict) else {"": overrides}
    for name in ("is_matryoshka", "matryoshka_dimensions"):
        rest.pop(name, None)
    if rest not in ({}, _QWEN3_RERANKER):
        raise Refusal.of("hf_overrides", overrides)
    return "qwen3" if rest else None


def _parallel(count: Any) -> int | None:
    """The tensor-parallel size. It changes no answer, so a script that asks for too many accelerators runs on one."""
    return count if type(count) is int and count > 1 and count <= count_accelerators() else None


def _quantization(method: str | None, model: str, revision: str | None) -> str | None:
    """What to quantize to at load. For a checkpoint that is quantized already, vLLM's keyword only picks kernels."""
    if method is None or open_source(model, revision).is_quantized:
        return None
    if method not in ("fp8", "int8", "int4"):
        raise Refusal.of("quantization", method, f"{model} is not quantized: use fp8, int8 or int4, or remove it.")
    return method
