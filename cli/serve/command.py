"""`rehost serve`."""

import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...configs import IngressArgs, ModelArgs
from ...configs.keys import API_KEY_VARIABLE, read_values
from .. import output
from ..check import arguments, findings, given_config, serve_config, variables
from ..check.finding import Finding


def run(sources: Sequence[str], host: str | None, port: int | None, **options: Any) -> int:
    shared = arguments.settings(**options)
    config = given_config.read(sources, shared) or _config_for(sources, shared)
    if config is None:
        return 1
    http: dict[str, Any] = serve_config.HTTP_OPTIONS | (config.get("http_options") or {})
    http["host"], http["port"] = host or http["host"], port or http["port"]
    config["http_options"] = http
    _require_free(http["host"], http["port"])
    _prepare_keys(config)
    _warn_if_closed(http["host"])
    _warn_of_endpoints(config)
    config.setdefault("logging_config", {"log_level": "WARNING"})
    return _serve(variables.kept_aside(config, Path.cwd() / ".rehost/variables"))


def _config_for(sources: Sequence[str], shared: dict[str, Any]) -> dict[str, Any] | None:
    found = findings.examine(arguments.models(sources, shared))
    for finding in found:
        for problem in finding.problems:
            output.say(f"{finding.name} failed: {problem}")
        for warning in finding.warnings:
            output.note(f"{finding.name}: {warning}")
    passed = [finding for finding in found if not finding.problems]
    return serve_config.build(passed) if passed else None


def _prepare_keys(config: dict[str, Any]) -> None:
    for _, args in given_config.applications(config, given_config.INGRESS_PATH):
        if isinstance(args, dict) and read_values(
            IngressArgs.parse({"keys": args.get("keys", {})}).keys
        ):
            # Make sure of a key with all rights, which this command needs to poll every model.
            os.environ[API_KEY_VARIABLE] = os.environ.get(API_KEY_VARIABLE) or secrets.token_hex()


def _warn_if_closed(host: str) -> None:
    from ...deployments.protocols import access  # Its package imports Ray, which is slow.

    if access.is_closed() and not access.is_loopback(host):
        output.note(
            f"There is no {API_KEY_VARIABLE}, so other machines are refused. Set it, or "
            f"{access.ANONYMOUS_VARIABLE}=1 to serve anyone who can reach the port."
        )


def _warn_of_endpoints(config: dict[str, Any]) -> None:
    named = given_config.applications(config, given_config.MODEL_PATH)
    models = [Finding(ModelArgs(source="?"), name) for name, _ in named]
    for _, args in given_config.applications(config, given_config.INGRESS_PATH):
        for finding in [*findings.of_endpoints(args, models), *models]:
            for problem in finding.problems if finding.endpoint else []:
                output.say(f"{finding.name} failed: {problem}")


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
    from ...deployments.cluster import instance
    from .announcing import Announcer

    schema = instance.validated(config)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    output.note("Starting Ray.")
    with instance.running(schema):
        stopping = _on_signals()  # Install the handlers after Ray has installed its own.
        announcer, took = Announcer(config), 0.0
        # With many models each poll keeps Serve's controller busy, so pause longer after a slow
        # one.
        while not stopping.wait(max(0.5, took) if announcer.waiting else min(3 + 50 * took, 60)):
            began = time.monotonic()
            announcer.update()
            took = time.monotonic() - began
            if announcer.is_hopeless:
                output.note("Nothing can be served.")
                return 1
        output.note("Finishing the requests in flight. Signal again to stop at once.")
        # On a busy machine, Serve's handles warn of each replica that takes 0.1 s to answer.
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        instance.drain()
    # Ray's last lines may report that Serve's controller was killed, which is how it always ends.
    output.note("The server has stopped.")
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
