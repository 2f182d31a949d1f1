"""Starts a model's program on ports of its own, and stops it."""

from __future__ import annotations

import os
import random
import re
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from ....configs import LoadError
from ....sources import layout
from ....sources.workspace.fixed_paths import FixedPaths
from ...planning.archive import Archive
from . import COMMAND, words

# Between the ports that Ray gives to its workers and to replicas, and below the kernel's own.
_PORTS, _BLOCK = range(23000, 30000), 10


class Program:
    def __init__(self, archive: Archive, fixed_paths: FixedPaths) -> None:
        self.port, self._claim = _claim_ports()
        folder, files = words.own_files(archive)
        for path in {*files.values(), *filter(words.is_script, layout.files(folder))}:
            _make_runnable(path, fixed_paths)
        given = list(COMMAND.of(archive) or ())
        port = re.compile(rf"\${words.PORT_VARIABLE}\b|\${{{words.PORT_VARIABLE}}}")
        command = [port.sub(str(self.port), fixed_paths.in_text(word)) for word in given]
        if 0 in files:
            command[0] = str(files[0])
        self.name = Path(given[0]).name
        ports = {
            words.PORT_VARIABLE: str(self.port),
            "SAGEMAKER_SAFE_PORT_RANGE": f"{self.port + 1}-{self.port + _BLOCK - 1}",
        }
        env = {"PYTHONUNBUFFERED": "1", **os.environ, **ports}
        try:
            self._process = subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL)
        except OSError as error:
            raise LoadError(
                f"{given[0]} cannot be started: {error.strerror}. It must be a program among the "
                "model's files, with a #! line if it is a script, or one on every node's PATH."
            ) from None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def addresses(self) -> set[tuple[str, int]]:
        """Where it and the processes that it started listen."""
        found = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                listing: Any = getattr(process, "net_connections", None) or process.connections  # pyright: ignore
                found |= {tuple(each.laddr) for each in listing("tcp") if each.status == "LISTEN"}
        return found

    def stop(self, patience_s: float) -> None:
        """SIGTERM, and then the same for what it leaves. The worker's end kills the rest."""
        deadline, family = time.monotonic() + patience_s, psutil.Process().children(recursive=True)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience_s)
        for process in family:
            with suppress(psutil.Error):
                process.terminate()
        while time.monotonic() < deadline and any(map(_is_running, family)):
            time.sleep(0.05)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _claim_ports() -> tuple[int, socket.socket]:
    """A free block, and a socket whose name keeps other workers off it until this one ends.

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


def _make_runnable(path: Path, fixed_paths: FixedPaths) -> None:
    """Zip files and S3 keep no permission to execute, and only .py files have new paths."""
    if words.is_script(path):
        content = path.read_bytes().replace(b"\r\n", b"\n")
        if words.is_python(path):
            # The container's Python is now the model's own, which is first on PATH.
            content = re.sub(rb"\A#!/\S*python[\d.]*", b"#!/usr/bin/env python", content)
            content = content if path.suffix == ".py" else fixed_paths.in_source(content, path.name)
        else:
            content = os.fsencode(fixed_paths.in_text(os.fsdecode(content)))
        path.unlink()  # It may be a link.
        path.write_bytes(content)
    path.chmod(0o700)
