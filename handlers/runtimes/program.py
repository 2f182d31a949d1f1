"""Runs a server as a worker's child: gives it ports of its own, watches its health, stops it."""

from __future__ import annotations

import os
import random
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import psutil

from ...configs import LoadError
from ..errors import RequestError, TimedOut, Unhealthy, summary

# This range lies between Ray's ports for workers and for replicas, and below the ephemeral ports.
_PORTS, _BLOCK = range(23000, 30000), 10
_TICK_S, _PING_EVERY_S, _PING_TIMEOUT_S = 0.05, 1, 2
_FAILED_PINGS = 5


class Program:
    def __init__(self, name: str, health_path: str, timeout_s: float) -> None:
        self.name, self._health_path, self._timeout_s = name, health_path, timeout_s
        self.port, self._claim = _claim_ports()
        self.spare_ports = range(self.port + 1, self.port + _BLOCK)
        self.heard_at = time.monotonic()  # when it last sent anything
        self._fault: str | None = None

    def start(self, command: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
        env = {"PYTHONUNBUFFERED": "1", **env}
        self._process = subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL)

    def wait_until_healthy(self, on_miss: Callable[[], None] = lambda: None) -> None:
        """The replica ends this wait after `load_timeout_s`."""
        while self._ping() != 200:
            if (code := self.exit_code) is not None:
                # Exit as the program did, so that the replica reports the program's last output.
                if code < 0 and -code in (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT):
                    os.kill(os.getpid(), -code)
                os._exit(code if code >= 0 else 128 - code)
            on_miss()
            time.sleep(0.2)

    def host(self, serve: Callable[[], None]) -> None:
        """As `Handler.host`."""
        serving = threading.Thread(target=serve, daemon=True)
        serving.start()
        threading.Thread(target=self._watch_health, daemon=True).start()
        while serving.is_alive():
            if (code := self.exit_code) is not None:
                how = f"exited with status {code}" if code >= 0 else f"got signal {-code}"
                raise Unhealthy(f"{self.name} {how}")
            if self._fault:
                self.stop(_PING_TIMEOUT_S)
                raise Unhealthy(f"{self.name} {self._fault}")
            serving.join(_TICK_S)

    def connection(self, timeout_s: float) -> HTTPConnection:
        # Each request gets a new connection, since keep-alive would block a single-threaded
        # program.
        return HTTPConnection("127.0.0.1", self.port, timeout=timeout_s)

    @contextmanager
    def failures_named(self) -> Iterator[None]:
        try:
            yield
        except socket.timeout:
            raise TimedOut(
                f"The program was silent for timeout_s ({self._timeout_s:g} s)."
            ) from None
        except (OSError, HTTPException) as error:
            raise RequestError(f"The program gave no whole answer: {summary(error)}", 502) from None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def addresses(self) -> set[tuple[str, int]]:
        """Return the addresses on which the program and its child processes listen."""
        found = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                listing: Any = getattr(process, "net_connections", None) or process.connections  # pyright: ignore
                found |= {tuple(each.laddr) for each in listing("tcp") if each.status == "LISTEN"}
        return found

    def stop(self, patience_s: float) -> None:
        """Send SIGTERM to the program, then to its children. Survivors die with the worker."""
        deadline, family = time.monotonic() + patience_s, psutil.Process().children(recursive=True)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience_s)
        for process in family:
            with suppress(psutil.Error):
                process.terminate()
        while time.monotonic() < deadline and any(map(_is_running, family)):
            time.sleep(0.05)

    def _watch_health(self) -> None:
        failures, self.heard_at = 0, time.monotonic()
        while not self._fault:
            time.sleep(_PING_EVERY_S)
            status = self._ping()
            if status is not None:
                failures, self.heard_at = 0 if status == 200 else failures + 1, time.monotonic()
            if failures >= _FAILED_PINGS:
                self._fault = (
                    f"answered {self._health_path} with {status or 'a closed port'} "
                    f"{failures} times in a row"
                )
            # A program with one thread cannot answer a ping while it works on a request.
            elif time.monotonic() - self.heard_at > self._timeout_s + _PING_TIMEOUT_S:
                self._fault = (
                    f"answered nothing, not even {self._health_path}, for timeout_s "
                    f"({self._timeout_s:g} s)"
                )

    def _ping(self) -> int | None:
        """The status; 0 if the connection fails, and None if the answer is late."""
        try:
            with closing(self.connection(_PING_TIMEOUT_S)) as connection:
                connection.request("GET", self._health_path)
                with connection.getresponse() as reply:
                    reply.read(1 << 16)
                    return reply.status
        except socket.timeout:
            return None
        except (OSError, HTTPException):
            return 0


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _claim_ports() -> tuple[int, socket.socket]:
    """Return the first port of a free block, and a socket that reserves it while this worker runs.

    A program may take minutes to listen, and until then its port looks free.
    """
    starts = list(_PORTS[::_BLOCK])
    for start in random.SystemRandom().sample(starts, len(starts)):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0rehost-ports-{start}")
            with ExitStack() as probes:
                for port in range(start, start + _BLOCK):
                    probes.enter_context(socket.socket()).bind(("", port))
        except OSError:
            claim.close()
        else:
            return start, claim
    raise LoadError(f"This node has no {_BLOCK} free ports from {_PORTS[0]} to {_PORTS[-1]}.")
