"""One log format for rehost and for user code, with the model's name and without secrets."""

import builtins
import logging
import os
import sys
from typing import Any, TextIO

from ..handlers import secrets

log = logging.getLogger("rehost")

_FAST_PATH_FLAGS = ("RAY_SERVE_ENABLE_HA_PROXY", "RAY_SERVE_THROUGHPUT_OPTIMIZED")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Indented, so that a caller's text cannot pass for a line of the log.
        return secrets.hidden(super().format(record)).replace("\r", "\\r").replace("\n", "\n    ")


class _Hiding:
    """Standard output or error, with secrets hidden."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(secrets.hidden(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def start(name: str = "rehost") -> logging.Handler:
    handler = logging.StreamHandler(sys.__stderr__)
    label = name.replace("%", "%%")
    handler.setFormatter(_Formatter(f"%(levelname)s %(asctime)s [{label}] %(message)s"))
    log.handlers[:] = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False
    return handler


def start_for_user_code(name: str) -> None:
    """Also takes the root logger and `print`, which Serve may otherwise hold back in a buffer."""
    logging.basicConfig(level=logging.INFO, handlers=[start(name)], force=True)
    for chatty in ("httpx", "httpx2", "botocore"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    if sys.__stdout__ and sys.__stderr__:
        sys.stdout, sys.stderr = _Hiding(sys.__stdout__), _Hiding(sys.__stderr__)
        builtins.print = _print


def _print(
    *values: Any,
    sep: str | None = " ",
    end: str | None = "\n",
    file: Any = None,
    flush: bool = False,
) -> None:
    stream = file or sys.stdout
    stream.write(
        (" " if sep is None else sep).join(map(str, values)) + ("\n" if end is None else end)
    )
    if flush or file is None:
        stream.flush()


def warn_if_slow_path() -> None:
    if missing := [flag for flag in _FAST_PATH_FLAGS if os.environ.get(flag) != "1"]:
        log.warning(
            "Serve is on its slow path: %s not set. Copy `controller_options` from rehost's "
            "serve_config.yaml; it counts only when Serve first starts.",
            " and ".join(missing),
        )
