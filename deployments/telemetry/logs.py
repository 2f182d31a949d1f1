"""One log format for rehost and its workers, with the model's name and without secrets."""

import logging
import math
import os
import sys
import time

from ...handlers import secrets
from ...handlers.errors import summary

log = logging.getLogger("rehost")

_FAST_PATH_FLAGS = ("RAY_SERVE_ENABLE_HA_PROXY", "RAY_SERVE_THROUGHPUT_OPTIMIZED")
_FORMAT = "%(levelname)s %(asctime)s [%(label)s] %(message)s"
_REPEATED_AFTER_S = 300

_warned_at: dict[str, float] = {}


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Indented, so that a caller's text cannot pass for a line of the log.
        return secrets.hidden(super().format(record)).replace("\r", "\\r").replace("\n", "\n    ")


def start(name: str = "rehost") -> None:
    handler = logging.StreamHandler(sys.__stderr__)
    # A record's `extra` may give another label, as when the ingress logs a model's request.
    handler.setFormatter(_Formatter(_FORMAT, defaults={"label": name}))
    log.handlers[:] = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False


def as_lines(label: str, level: int, at: float, text: str) -> list[str]:
    """An entry as the log of a replica would have it."""
    known = {"levelname": logging.getLevelName(level), "created": at, "msecs": at % 1 * 1000}
    record = logging.makeLogRecord({"label": label, "msg": text, **known})
    return _Formatter(_FORMAT).format(record).split("\n")


def excerpt(text: str, longest: int) -> str:
    """Shorten a caller's text. Secrets are hidden first, since cutting could leave part of one."""
    return secrets.hidden(text)[:longest].encode(errors="replace").decode()


def telemetry_failed(what: str, error: BaseException) -> None:
    """Log a telemetry failure.

    The warning is rate-limited, since it may recur for every request.
    """
    if time.monotonic() - _warned_at.get(what, -math.inf) > _REPEATED_AFTER_S:
        _warned_at[what] = time.monotonic()
        log.warning("%s: %s", what, summary(error))


def warn_if_slow_path() -> None:
    if missing := [flag for flag in _FAST_PATH_FLAGS if os.environ.get(flag) != "1"]:
        log.warning(
            "Serve is on its slow path: %s not set. Copy `controller_options` from rehost's "
            "serve_config.yaml; it counts only when Serve first starts.",
            " and ".join(missing),
        )
