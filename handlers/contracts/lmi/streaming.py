"""A stand-in for djl_python's StreamingUtils, built on the model's own `generate`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

from ..container.partial import Partial

# The sampling filters in the order that LMI applies them, each with the value that turns it off.
_FILTERS = {
    "temperature": ("TemperatureLogitsWarper", 1),
    "top_p": ("TopPLogitsWarper", 1),
    "top_k": ("TopKLogitsWarper", 0),
    "typical_p": ("TypicalLogitsWarper", 1),
}
# LMI's own decoding loop ignores the model's generation_config, so these values override it.
_PLAIN = {
    "num_beams": 1, "num_return_sequences": 1, "min_length": 0, "no_repeat_ngram_size": 0,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "bad_words_ids": None,
    "suppress_tokens": None, "temperature": 1.0, "top_p": 1.0, "top_k": None, "typical_p": 1.0,
}  # fmt: skip


class StreamingUtils(Partial):
    DEFAULT_MAX_NEW_TOKENS = 50

    @staticmethod
    def use_hf_default_streamer(
        model: Any, tokenizer: Any, inputs: Any, device: Any = None, **kwargs: Any
    ) -> Iterator[list[str]]:
        """Yield the prompts, and then at each step the new token of each sequence."""
        for ids in _steps(model, tokenizer, inputs, device, kwargs):
            rows = ids if ids.dim() > 1 else [ids]
            yield [tokenizer.decode(row, skip_special_tokens=True) for row in rows]

    @staticmethod
    def get_stream_generator(execution_engine: str) -> Callable[..., Iterator[list[str]]]:
        if execution_engine not in ("Accelerate", "DeepSpeed"):
            raise ValueError(f"rehost cannot stream for {execution_engine}. Use Accelerate.")
        return _tokens


def _tokens(
    model: Any, tokenizer: Any, inputs: Any, device: Any = None, **kwargs: Any
) -> Iterator[list[str]]:
    import transformers

    if kwargs.get("beam_size", 1) > 1:
        raise NotImplementedError("A stream cannot search with beams.")
    filters = [
        getattr(transformers, kind)(kwargs[key] if key == "top_k" else float(kwargs[key]))
        for key, (kind, off) in _FILTERS.items()
        if kwargs.get(key, off) != off
    ]
    end = tokenizer.eos_token_id
    pad = tokenizer.pad_token_id if tokenizer.pad_token else end
    settings = {
        **_PLAIN,
        "max_new_tokens": kwargs.get("max_new_tokens", StreamingUtils.DEFAULT_MAX_NEW_TOKENS),
        "do_sample": bool(kwargs.get("do_sample") or _FILTERS.keys() & kwargs.keys()),
        "repetition_penalty": float(kwargs.get("repetition_penalty", 1)),
        "logits_processor": transformers.LogitsProcessorList(filters),
        "eos_token_id": end,
        "pad_token_id": pad,
    }
    for ids in islice(_steps(model, tokenizer, inputs, device, settings), 1, None):
        yield [tokenizer.decode([pad if each == end else each]) for each in ids.tolist()]


def _steps(
    model: Any, tokenizer: Any, inputs: Any, device: Any, settings: dict[str, Any]
) -> Iterator[Any]:
    from ...acceleration.generation.stepping import as_it_is_made

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = tokenizer(inputs, padding=True, return_tensors="pt", return_token_type_ids=False)
    prompts = prompts.to(model.device if device is None else device)

    def make(send: Callable[[Any], None]) -> None:
        model.generate(**prompts, streamer=SimpleNamespace(put=send, end=bool), **settings)

    return as_it_is_made(make)
