"""`rehost serve`."""

import logging
import signal
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from . import discovery, findings, output, serve_config


def run(
    sources: Sequence[str],
    env: Sequence[str],
    script: str | None,
    host: str | None,
    port: int | None,
) -> int:
    config = _given_config(sources)
    if config and (env or script):
        raise output.Unable("With a Serve config, set `env` and `script` in each model's `args`.")
    config = config or _config_for(sources, env, script)
    if config is None:
        return 1
    http: dict[str, Any] = serve_config.HTTP_OPTIONS | (config.get("http_options") or {})
    http["host"], http["port"] = host or http["host"], port or http["port"]
    config["http_options"] = http
    _require_free(http["host"], http["port"])
    config.setdefault("logging_config", {"log_level": "WARNING"})
    return _serve(config)


def _given_config(sources: Sequence[str]) -> dict[str, Any] | None:
    """A Serve config, as opposed to a Cortex project's YAML."""
    for path in map(Path, sources):
        if path.suffix not in (".yaml", ".yml") or not path.is_file():
            continue
        try:
            content = yaml.safe_load(path.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            # The parser's own text quotes the line, which may hold a secret.
            line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
            problem = getattr(error, "problem", None) or type(error).__name__
            raise output.Unable(f"{path} cannot be read as YAML: {problem}, line {line}.") from None
        if isinstance(content, dict) and content.keys() & {"applications", "http_options"}:
            if len(sources) > 1:
                raise output.Unable(
                    f"{path} is a Serve config. Give it alone, or list the rest in it."
                )
            return content
    return None


def _config_for(
    sources: Sequence[str], env: Sequence[str], script: str | None
) -> dict[str, Any] | None:
    found = findings.examine(discovery.models(sources, env, script))
    for finding in found:
        for problem in finding.problems:
            output.say(f"{finding.name} failed: {problem}")
        for warning in finding.warnings:
            output.note(f"{finding.name}: {warning}")
    passed = [finding for finding in found if not finding.problems]
    return serve_config.build(passed) if passed else None


def _require_free(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except (OSError, TypeError, OverflowError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise output.Unable(
            f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from None


def _serve(config: dict[str, Any]) -> int:
    from ..deployments import instance
    from .announcing import Announcer

    schema = instance.validated(config)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    output.note("Starting Ray.")
    with instance.running(schema):
        stopping = _on_signals()  # After Ray has set its own.
        announcer = Announcer(config)
        while not stopping.wait(0.5 if announcer.waiting else 3):
            announcer.update()
            if announcer.is_hopeless:
                output.note("Nothing can be served.")
                return 1
        output.note("Finishing the requests in flight. Signal again to stop at once.")
        instance.drain()
    return 0


def _on_signals() -> threading.Event:
    stopping = threading.Event()

    def stop(number: int, frame: object) -> None:
        if stopping.is_set():
            raise KeyboardInterrupt
        stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    return stopping
