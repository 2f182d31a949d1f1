"""Works out which Cortex releases accept a YAML file, and how those releases behave."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# The keys of an API with a predictor class, by the first and last minor release that took them.
_SPANS = {
    (12, 13): ("compute.init_replicas", "compute.max_replicas", "compute.min_replicas"),
    (12, 16): ("tracker",),
    (12, 17): ("endpoint", "predictor.model"),
    (14, 17): ("autoscaling.threads_per_worker", "autoscaling.workers_per_replica"),
    (14, 33): ("autoscaling", "update_strategy"),
    (16, 17): ("local_port",),
    (16, 33): ("predictor.image", "predictor.tensorflow_serving_image"),
    (17, 25): ("monitoring",),
    (18, 21): ("predictor.models.[]",),
    (18, 24): ("predictor.model_path",),
    (18, 25): ("networking.api_gateway", "networking.local_port"),
    (18, 33): ("networking", "predictor.processes_per_replica", "predictor.threads_per_process"),
    (22, 33): ("predictor.models.dir", "predictor.models.paths"),
    (25, 33): ("predictor.models.path", "predictor.multi_model_reloading"),
    (26, 33): ("predictor.log_level", "predictor.shm_size"),
    (30, 33): ("predictor.dependencies",),
}
_KEYS = {key: span for span, keys in _SPANS.items() for key in keys}
_PYTHON_KEYS = {"predictor.model_path": (22, 24), "predictor.server_side_batching": (25, 33)}
_KINDS = {"api": (12, 12), None: (13, 18), "AsyncAPI": (31, 33)}


@dataclass(frozen=True)
class Dialect:
    """The ways in which releases answer differently."""

    always_json: bool  # every payload is parsed as JSON
    text_payloads: bool | None  # text/plain arrives as str; None if the YAML does not tell
    raw_replies: bool  # a str or bytes result is sent as it is
    json_tricks: bool  # the json-tricks library serializes what `json` cannot
    flask_errors: bool
    payload_word: str
    info_key: str
    reloads: bool

    @classmethod
    def of(cls, first: int, last: int) -> Dialect:
        info_key = "model_signature" if last <= 17 else "model_signatures"
        return cls(
            always_json=last <= 16,
            text_payloads=None if first < 25 <= last else last >= 25,
            raw_replies=last >= 16,
            json_tricks=last <= 14,
            flask_errors=last <= 13,
            payload_word="sample" if last <= 11 else "payload",
            info_key=info_key if last <= 21 else "model_metadata",
            reloads=last >= 22,
        )


def fitting(api: dict[str, Any]) -> tuple[int, int]:
    """Return the first and last minor release that accept the API's keys.

    If no single release accepts them all, the first is greater than the last.
    """
    known = {**_KEYS, **(_PYTHON_KEYS if api["predictor"]["type"] == "python" else {})}
    spans = [_KINDS.get(api.get("kind"), (19, 33)), *filter(None, map(known.get, _paths(api)))]
    return max(first for first, _ in spans), min(last for _, last in spans)


def difference(first: int, last: int, has_live_models: bool) -> str | None:
    """Describe the changes between these releases that affect every caller, if there are any.

    The change to text/plain payloads is left out, since it affects only some callers.
    """
    changes = {
        14: "a failed prediction gave 406",
        15: "dates and pandas values were written by json-tricks",
        16: "a returned text was written as JSON, with quotes",
        17: "every payload was parsed as JSON",
        **({22: "a model's new version was not taken up"} if has_live_models else {}),
    }
    found = [f"before 0.{minor} {what}" for minor, what in changes.items() if first < minor <= last]
    return "; ".join(found) or None


def _paths(values: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(values, list):
        yield f"{prefix}[]"
    elif isinstance(values, dict) and prefix.count(".") < 3:
        for key, value in values.items():
            yield f"{prefix}{key}"
            yield from _paths(value, f"{prefix}{key}.")
