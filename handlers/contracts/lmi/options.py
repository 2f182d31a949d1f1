"""Classifies each key of serving.properties as read, ignored or refused."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ....configs import LoadError
from ....sources.compat import removeprefix
from ...runtimes.generation import EngineSettings
from ...runtimes.generation.settings import uses_vllm
from ..container.entry import MODEL_DIR
from ..container.language_models import memory_share
from .properties import OPTION, Properties

_MERGE = "needs adapters. Merge the adapter into its base model, serve that, and remove the key."
_JAVA = "is for DJL's Java engines. Remove it, and serve the model with a model.py."
_SERVER = "names a program of the image. Remove it, and set `python` if another is needed."
# These options are refused for every handler, unless they are set to false.
REFUSED = {
    "enable_lora": _MERGE,
    "is_peft_model": _MERGE,
    "enable_stateful_sessions": "needs sticky sessions, which rehost lacks. Remove it.",
    "pythonExecutable": _SERVER,
    "translator": _JAVA,
    "translatorFactory": _JAVA,
}
# These options are refused only for the built-in handlers, because a script receives every key.
REFUSED_WITHOUT_SCRIPT = {
    "bedrock_compat": "asks for Bedrock's inner format. Remove it.",
    "enable_auto_tool_choice": "needs a tool parser, which rehost lacks. Remove it.",
    "tool_call_parser": "needs a tool parser, which rehost lacks. Remove it.",
    "enable_reasoning": "needs a reasoning parser. Remove it, and the text holds the reasoning.",
    "reasoning_parser": "is not supported. Remove it, and the text holds the reasoning.",
    "stop_sequence": "is not supported. Remove it, and send stops with each request.",
    "decoding_strategy": "is not supported. Remove it, and send do_sample with each request.",
    "tokenizer": "is not read. Remove it, and put the tokenizer's files beside the weights.",
    **dict.fromkeys(
        ("load_in_4bit", "load_in_8bit"),
        "needs bitsandbytes. Remove it to serve the weights as saved, or write a model.py.",
    ),
}
READ = {
    "async_mode", "chat_template", "dtype", "data_type", "enable_streaming", "entryPoint", "env",
    "generation_config", "gpu_memory_utilization", "handler", "max_model_len",
    "max_num_batched_tokens", "max_num_seqs", "max_rolling_batch_prefill_tokens",
    "max_rolling_batch_size", "model_id", "model_loading_timeout", "mpi_mode", "output_formatter",
    "override_generation_config", "predict_timeout", "quantization", "quantize", "revision",
    "rolling_batch", "s3url", "served_model_name", "task", "tensor_parallel_degree",
    "tensor_parallel_size", "tgi_compat", "trust_remote_code",
}  # fmt: skip
# These options are ignored: they affect only speed or logging, never the output.
WITHOUT_BEARING = {
    "chat_template_content_format", "cluster_size", "device", "device_map", "disable_flash_attn",
    "disable_log_requests", "disable_log_stats", "draft_model_id", "draft_model_tp_size",
    "enable_venv", "fully_sharded_loras", "load_format", "log_request_metric",
    "long_lora_scaling_factors", "lora_dtype", "lora_extra_vocab_size", "low_cpu_mem_usage",
    "max_cpu_loras", "max_logprobs", "max_lora_rank", "max_loras", "max_sparsity", "max_splits",
    "metrics_aggregation", "modelName", "paged_attention", "parallel_loading",
    "pipeline_parallel_degree", "record_acceptance_rate", "retry_threshold", "spec_length",
    "speculative_draft_model", "speculative_length", "use_custom_all_reduce", "waiting_steps",
    "cpu_offload_gb_per_gpu", "lmcache_auto_config", "lmcache_config_file", "batch_size",
    "multi_gpu", "speculative_telemetry", "use_passive_workers", "use_v2_block_manager",
    "device_id", "limit_mm_per_prompt", "max_context_len_to_capture", "max_seq_len_to_capture",
    "ngram_prompt_lookup_max", "ngram_prompt_lookup_min", "num_scheduler_steps",
    "num_speculative_tokens", "speculative_config", "speculative_draft_tensor_parallel_size",
    "speculative_max_model_len", "speculative_model",
    # The SageMaker SDK and JumpStart misspell these two, so LMI ignores them as well.
    "enable_chuncked_prefill", "prediction_timeout",
}  # fmt: skip
# These options do not affect the output either, but are passed on when vLLM is the engine.
TUNING = {
    "block_size", "cpu_offload_gb", "disable_custom_all_reduce", "enable_chunked_prefill",
    "enable_prefix_caching", "enforce_eager", "swap_space", "async_scheduling",
    "compilation_config", "distributed_executor_backend", "enable_expert_parallel",
}  # fmt: skip
_DTYPES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "half": "float16",
    "auto": None,
}
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")


def refuse(found: Properties, reasons: Mapping[str, str]) -> None:
    for name, reason in reasons.items():
        if (found.option(name) or "false").lower() != "false":
            raise LoadError(f"{found.name(name)} {reason}")


def unknown(found: Properties) -> list[str]:
    """Return the options that rehost does not know.

    LMI passes such options to vLLM if vLLM knows them, so they may affect the output.
    """
    known = {*READ, *WITHOUT_BEARING, *TUNING, *REFUSED, *REFUSED_WITHOUT_SCRIPT}
    names = (key[len(OPTION) :] for key in found.values if key.startswith(OPTION))
    return [name for name in names if name not in known and found.option(name)]


def settings(found: Properties) -> dict[str, Any]:
    """Translate DJL Serving's server settings into keys of `args`."""
    workers = ("gpu.maxWorkers", "maxWorkers", "gpu.minWorkers", "minWorkers")
    made = {
        "timeout_s": found.count("predict_timeout"),
        "load_timeout_s": found.count("model_loading_timeout"),
        "max_queue": found.count("job_queue_size"),
        "max_body_mb": (found.count("max_request_size") or 0) / 2**20,
        "workers": _first_count(found, *workers),
    }
    return {key: value for key, value in made.items() if value}


def batch_size(found: Properties) -> int:
    """Return the server's batch size. `option.batch_size` is the script's, and is not read."""
    names = ("max_dynamic_batch_size", "batch_size", "default_batch_size")
    return _first_count(found, *(name for name in names if name in found.values)) or 1


def dtype(found: Properties) -> str | None:
    name = (found.option("dtype") or found.option("data_type") or "auto").lower()
    if name not in (*_DTYPES, *_DTYPES.values()):
        raise LoadError(f"{found.name('dtype')} is {name!r}. Use fp32, fp16, bf16 or auto.")
    return _DTYPES.get(name, name)


def engine_settings(found: Properties, env: Mapping[str, str], gpus: float) -> EngineSettings:
    passed = [*unknown(found), *(filter(found.option, sorted(TUNING)) if uses_vllm(env) else ())]
    degree = "tensor_parallel_degree"
    is_every_gpu = found.option(degree) == "max"
    shards = None if is_every_gpu else _first_count(found, degree, "tensor_parallel_size")
    memory_option = "gpu_memory_utilization"
    quantize = "quantize" if found.option("quantize") else "quantization"
    return EngineSettings(
        dtype=dtype(found),
        trust_remote_code=found.is_on("trust_remote_code"),
        uses_generation_config=False,
        max_sequences=_first_count(found, "max_rolling_batch_size", "max_num_seqs"),
        max_total_tokens=found.count("max_model_len"),
        max_prefill_tokens=_first_count(
            found, "max_rolling_batch_prefill_tokens", "max_num_batched_tokens"
        ),
        gpu_memory_share=memory_share(found.option(memory_option), found.name(memory_option)),
        # Sharding does not affect the output, and the transformers engine uses one GPU.
        gpus=max(shards or int(gpus), 1) if uses_vllm(env) else 1,
        quantize=found.option(quantize),
        vllm_arguments={name: str(found.option(name)) for name in passed},
        names={"quantize": found.name(quantize), **{name: found.name(name) for name in passed}},
    )


def usual_sampling(found: Properties, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sampling defaults that vLLM's OpenAI server takes from generation_config.json."""
    if (source := found.option("generation_config") or "auto") not in ("auto", "vllm"):
        raise LoadError(f"{found.name('generation_config')} must be auto or vllm.")
    try:
        own = {**json.loads(found.option("override_generation_config") or "{}")}
    except (TypeError, ValueError):
        name = found.name("override_generation_config")
        raise LoadError(f"{name} must be a JSON object.") from None
    values = {**(saved if source == "auto" else {}), **own}
    return {name: values[name] for name in _SAMPLING if values.get(name) is not None}


def chat_template(found: Properties) -> str | None:
    """Return the chat template. The option holds either the template or the path of its file."""
    if not (given := found.option("chat_template")) or "{" in given:
        return given
    path = found.folder / removeprefix(given, f"{MODEL_DIR}/")
    if not path.is_file():
        raise LoadError(f"{found.name('chat_template')} names no file of the archive. Correct it.")
    return path.read_text("utf-8-sig")


def _first_count(found: Properties, *names: str) -> int | None:
    return next(filter(None, map(found.count, names)), None)
