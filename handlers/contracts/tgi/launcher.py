"""Reads the variables of TGI's launcher, in the worker and also for `rehost check`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....configs import ConfigError
from ...runtimes.generation import EngineSettings
from ...runtimes.generation.settings import uses_vllm
from ..container.language_models import memory_share
from ..container.variables import refuse, whole_number
from .releases import Release

_COUNTS = {
    "MAX_BEST_OF": 2,
    "MAX_CLIENT_BATCH_SIZE": 4,
    "MAX_CONCURRENT_REQUESTS": 128,
    "MAX_STOP_SEQUENCES": 4,
    "MAX_TOP_N_TOKENS": 5,
}
READ = (
    *_COUNTS, "CUDA_MEMORY_FRACTION", "DTYPE", "HF_MODEL_ID", "HF_MODEL_QUANTIZE",
    "HF_MODEL_REVISION", "HF_MODEL_TRUST_REMOTE_CODE", "MAX_BATCH_PREFILL_TOKENS", "MAX_BATCH_SIZE",
    "MAX_INPUT_LENGTH", "MAX_INPUT_TOKENS", "MAX_TOTAL_TOKENS", "MESSAGES_API_ENABLED", "NUM_SHARD",
    "PAYLOAD_LIMIT", "QUANTIZE", "SHARDED", "SM_NUM_GPUS", "TRUST_REMOTE_CODE",
)  # fmt: skip
_IN_CONFIG = "is not read. Remove it, and put `rope_scaling` into the model's config.json."
_REFUSED = {
    "API_KEY": "would protect nothing. Remove it, and give the ingress that key under `keys`.",
    "KV_CACHE_DTYPE": "is not supported. Remove it: the cache then has the model's own precision.",
    "LORA_ADAPTERS": "is not supported. Remove it, and serve each adapter merged into its model.",
    "NGROK": "is not supported. Remove it, and point a tunnel of your own at the ingress.",
    "ROPE_FACTOR": _IN_CONFIG,
    "ROPE_SCALING": _IN_CONFIG,
    "TOKENIZER_CONFIG_PATH": "is not read. Remove it, and save that file as the model's "
    "tokenizer_config.json.",
    "WEIGHTS_CACHE_OVERRIDE": "is not read. Remove it, and give that folder as `source`.",
}
# Maps TGI's quantization methods to vLLM's names, for those that both have.
_QUANTIZATIONS = {
    **{name: name for name in ("awq", "compressed-tensors", "fp8", "gptq", "marlin")},
    "bitsandbytes-nf4": "bitsandbytes",
}
_SHARE = "CUDA_MEMORY_FRACTION"
_DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class Limits:
    """The server's limits, named as in TGI's /info."""

    max_best_of: int
    max_client_batch_size: int
    max_concurrent_requests: int
    max_stop_sequences: int
    max_top_n_tokens: int
    max_input_tokens: int
    max_total_tokens: int


def limits(env: Mapping[str, str], config: Mapping[str, Any], release: Release) -> Limits:
    default_input, default_total = _default_lengths(config, release)
    total = whole_number(env, "MAX_TOTAL_TOKENS", default_total)
    names = ("MAX_INPUT_TOKENS",) * release.since(2) + ("MAX_INPUT_LENGTH",)
    given = {whole_number(env, name) for name in names if name in env}
    if len(given) > 1:
        raise ConfigError("args.env.MAX_INPUT_LENGTH contradicts MAX_INPUT_TOKENS. Remove it.")
    longest = given.pop() if given else min(default_input or total, total - 1)
    if not 0 < longest < total:
        raise ConfigError(
            f"args.env.MAX_TOTAL_TOKENS is {total}, and must be above the {longest} tokens that a "
            "prompt may have. Raise it, or lower MAX_INPUT_TOKENS (formerly MAX_INPUT_LENGTH)."
        )
    counts = {name.lower(): whole_number(env, name, usual) for name, usual in _COUNTS.items()}
    return Limits(**counts, max_input_tokens=longest, max_total_tokens=total)


def engine_settings(env: Mapping[str, str], gpus: float, max_total_tokens: int) -> EngineSettings:
    refuse(env, _REFUSED)
    quantize = _first_set(env, "HF_MODEL_QUANTIZE", "QUANTIZE")
    if env.get(quantize) and env[quantize] not in _QUANTIZATIONS:
        refuse(env, {quantize: f"is {env[quantize]}, which no engine here has. Remove it."})
    return EngineSettings(
        dtype=env.get("DTYPE") or None,
        trust_remote_code=trusts_remote_code(env),
        uses_generation_config=False,
        processed_logprobs=True,
        max_sequences=whole_number(env, "MAX_BATCH_SIZE") or None,
        max_total_tokens=max_total_tokens,
        max_prefill_tokens=whole_number(env, "MAX_BATCH_PREFILL_TOKENS") or None,
        gpu_memory_share=memory_share(env.get(_SHARE), f"args.env.{_SHARE}"),
        gpus=_shards(env, gpus),
        quantize=_QUANTIZATIONS.get(env.get(quantize, "")),
        names={"dtype": "DTYPE", "quantize": quantize},
    )


def trusts_remote_code(env: Mapping[str, str]) -> bool:
    return flag(env, _first_set(env, "HF_MODEL_TRUST_REMOTE_CODE", "TRUST_REMOTE_CODE"))


def flag(env: Mapping[str, str], name: str, default: bool = False) -> bool:
    value = env.get(name, "").strip().lower()
    if value not in ("", "true", "false"):
        raise ConfigError(f"args.env.{name} must be true or false.")
    return value == "true" if value else default


def _shards(env: Mapping[str, str], gpus: float) -> int:
    """Return the number of shards. Sharding changes no output, so without vLLM this is 1."""
    name, present = _first_set(env, "SM_NUM_GPUS", "NUM_SHARD"), max(math.ceil(gpus), 1)
    usual = present if flag(env, "SHARDED", True) else 1
    wanted = whole_number(env, name) if env.get(name) else usual
    if not uses_vllm(env):
        return 1
    if wanted > present:
        raise ConfigError(f"args.env.{name} is {wanted}. Set `gpus: {wanted}`, or remove it.")
    return max(wanted, 1)


def _default_lengths(config: Mapping[str, Any], release: Release) -> tuple[int | None, int]:
    """Return the default input-token and total-token limits.

    The first is None in releases where the input has no default limit of its own.
    """
    if not release.since(2):
        return (1024, 2048) if release.since(0, 9) else (1000, 1512)
    keys = ("max_position_embeddings", "max_seq_len") + ("n_positions",) * release.since(2, 0, 4)
    context = next(filter(None, map(config.get, keys)), _DEFAULT_CONTEXT)
    if release.since(2, 4, 1):
        return None, context
    return min(context, _DEFAULT_CONTEXT) - 1, min(context, _DEFAULT_CONTEXT)


def _first_set(env: Mapping[str, str], *names: str) -> str:
    """Return the first of `names` that is set.

    Pass SageMaker's name first, because its entry point copies that variable over the launcher's.
    """
    return next(filter(env.get, names), names[0])
