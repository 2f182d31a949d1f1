"""Logs one structured line for each failed or slow request. Floods are rate-limited and counted."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...handlers import secrets
from . import logs
from .outcomes import RequestOutcome

Event = dict[str, Any]

# Each status has its own allowance, so that a flood of 503 does not hide a single 500.
BURST, _LINES_PER_SECOND = 100, 2
_SUMMARY_S = 5
_LONGEST_TEXT, _LONGEST_TRACEBACK = 400, 6000
_HEADERS = {
    "inferenceId": "x-amzn-sagemaker-inference-id",
    "targetModel": "x-amzn-sagemaker-target-model",
    "traceparent": "traceparent",
}


class RequestLog:
    def __init__(self, write: Callable[[Event], None]) -> None:
        self._write = write
        self._allowances: dict[int, tuple[float, float]] = {}  # lines left, and as of when
        self._left_out: Counter[int] = Counter()

    def add(
        self, kind: str, outcome: RequestOutcome, revision: int | None, may_thin: bool = True
    ) -> None:
        """`kind` is "failed", "slow" or "answered"."""
        if may_thin and not self._allows(outcome.status):
            if not self._left_out:
                asyncio.get_running_loop().call_later(_SUMMARY_S, self._summarize)
            self._left_out[outcome.status] += 1
            return
        headers = outcome.request.headers
        given = {name: _text(headers.get(header)) for name, header in _HEADERS.items()}
        event = {
            "event": kind,
            "time": round(time.time(), 3),
            "requestId": _text(outcome.request.id),
            "inferenceId": given.pop("inferenceId"),
            "key": outcome.key,
            "revision": revision,
            "status": outcome.status,
            "ms": round(outcome.seconds * 1000, 2),
            "stageMs": {stage: round(each * 1000, 2) for stage, each in outcome.stages.items()},
        }
        more = {"called": _text(outcome.called), **given, "error": _text(outcome.error)}
        if outcome.traceback:  # Keep the end, which names the error and the code that raised it.
            more["traceback"] = secrets.hidden(outcome.traceback)[-_LONGEST_TRACEBACK:]
        self._write(event | {name: value for name, value in more.items() if value})

    def _allows(self, status: int) -> bool:
        now = time.monotonic()
        left, since = self._allowances.get(status, (BURST, now))
        left = min(left + (now - since) * _LINES_PER_SECOND, BURST)
        self._allowances[status] = left - (left >= 1), now
        return left >= 1

    def _summarize(self) -> None:
        counts, self._left_out = self._left_out, Counter()
        for status, count in counts.items():
            now = round(time.time(), 3)
            self._write({"event": "thinned", "time": now, "status": status, "leftOut": count})


def level_of(event: Event) -> int:
    if event["event"] == "answered":
        return logging.INFO
    return logging.ERROR if event["status"] >= 500 else logging.WARNING


def text_of(event: Event) -> str:
    """A line of JSON, and below it any traceback."""
    line = json.dumps({name: value for name, value in event.items() if name != "traceback"})
    return f"{line}\n{event['traceback']}" if "traceback" in event else line


def _text(value: str | None) -> str | None:
    return value and logs.excerpt(value, _LONGEST_TEXT)
