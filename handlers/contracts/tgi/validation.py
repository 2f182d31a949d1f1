"""TGI's checks of a request's parameters, in its order and with its messages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .errors import invalid
from .launcher import Limits

_SAMPLING_KEYS = {"temperature", "top_k", "top_p", "typical_p"}
_UNSUPPORTED = {
    "frequency_penalty": "In TGI its effect depends on the batch. Use `repetition_penalty`.",
    "grammar": "Leave it out, and check the text in the caller.",
    "watermark": "Leave it out.",
}


def check(inputs: str, parameters: Mapping[str, Any], limits: Limits, streams: bool) -> None:
    get, best_of = parameters.get, parameters.get("best_of", 1)
    stops, top_n, truncate = len(get("stop", ())), get("top_n_tokens", 0), get("truncate", 1)
    faults = [
        (streams and best_of != 1, "`best_of` != 1 is not supported when streaming tokens"),
        (
            streams and get("decoder_input_details"),
            "`decoder_input_details` == true is not supported when streaming tokens",
        ),
        (
            best_of > 1 and limits.max_best_of == 1,
            "`best_of` != 1 is not allowed for this endpoint",
        ),
        (
            best_of > max(limits.max_best_of, 1),
            f"`best_of` must be > 0 and <= {limits.max_best_of}. Given: {best_of}",
        ),
        (
            best_of > 1 and not (get("do_sample") or _SAMPLING_KEYS & parameters.keys()),
            "you must use sampling when `best_of` is > 1",
        ),
        (get("temperature", 1) <= 0, "`temperature` must be strictly positive"),
        (get("repetition_penalty", 1) <= 0, "`repetition_penalty` must be strictly positive"),
        (abs(get("frequency_penalty", 0)) > 2, "`frequency_penalty` must be >= -2.0 and <= 2.0"),
        (not 0 < get("top_p", 0.5) < 1, "`top_p` must be > 0.0 and < 1.0"),
        (not 0 < get("typical_p", 0.5) < 1, "`typical_p` must be > 0.0 and < 1.0"),
        (get("top_k", 1) <= 0, "`top_k` must be strictly positive"),
        (get("max_new_tokens") == 0, "`max_new_tokens` must be strictly positive"),
        (
            stops > limits.max_stop_sequences,
            f"`stop` supports up to {limits.max_stop_sequences} stop sequences. Given: {stops}",
        ),
        (best_of > 1 and "seed" in parameters, "`seed` must not be set when `best_of` > 1"),
        (
            top_n > limits.max_top_n_tokens,
            f"`top_n_tokens` must be >= 0 and <= {limits.max_top_n_tokens}. Given: {top_n}",
        ),
        (not inputs, "`inputs` cannot be empty"),
        (
            not 0 < truncate <= limits.max_input_tokens,
            f"`truncate` must be strictly positive and less than {limits.max_input_tokens}. "
            f"Given: {truncate}",
        ),
        *(
            (get(name), f"`{name}` is not supported by rehost. {advice}")
            for name, advice in _UNSUPPORTED.items()
        ),
    ]
    for is_at_fault, message in faults:
        if is_at_fault:
            raise invalid(message)


def check_lengths(prompt: int, new: int, limits: Limits) -> None:
    if prompt + new > limits.max_total_tokens:
        raise invalid(
            f"`inputs` tokens + `max_new_tokens` must be <= {limits.max_total_tokens}. "
            f"Given: {prompt} `inputs` tokens and {new} `max_new_tokens`"
        )
    if prompt > limits.max_input_tokens:
        raise invalid(
            f"`inputs` must have less than {limits.max_input_tokens} tokens. Given: {prompt}"
        )
