"""One log format for rehost and its workers, with the model's name and without secrets."""

import logging
import os
import sys

from ...handlers import secrets

log = logging.getLogger("rehost")

_FAST_PATH_FLAGS = ("RAY_SERVE_ENABLE_HA_PROXY", "RAY_SERVE_THROUGHPUT_OPTIMIZED")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Indented, so that a caller's text cannot pass for a line of the log.
        return secrets.hidden(super().format(record)).replace("\r", "\\r").replace("\n", "\n    ")


def start(name: str = "rehost") -> None:
    handler = logging.StreamHandler(sys.__stderr__)
    label = name.replace("%", "%%")
    handler.setFormatter(_Formatter(f"%(levelname)s %(asctime)s [{label}] %(message)s"))
    log.handlers[:] = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False


def warn_if_slow_path() -> None:
    if missing := [flag for flag in _FAST_PATH_FLAGS if os.environ.get(flag) != "1"]:
        log.warning(
            "Serve is on its slow path: %s not set. Copy `controller_options` from rehost's "
            "serve_config.yaml; it counts only when Serve first starts.",
            " and ".join(missing),
        )
