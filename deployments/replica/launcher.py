"""Starts and ends a model's worker processes, which run on the model's Python."""

import asyncio
import itertools
import json
import os
import shutil
import signal
import socket
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ...configs import LoadError
from ...handlers.planning.planner import Fetched
from ...handlers.planning.snapshot import Snapshot
from ...handlers.worker.permits import Permits
from ...handlers.worker.placement import Placement
from ...sources.environments.environment import Environment
from .output import Output
from .parents import Parent, Parents

# This is global because a process holds one replica, whose models all share its GPUs.
_workers_by_gpu: Counter[int] = Counter()


class DiedLoading(LoadError):
    """The process died during loading without reporting an error."""


@dataclass(frozen=True)
class WorkerProcess:
    pid: int
    connection: socket.socket
    permits: Permits
    output: Output
    folder: Path
    parent: Parent
    gpu: int


class Launcher:
    """Starts and ends one model's workers. The constructor blocks while it copies the files."""

    def __init__(
        self,
        model: Fetched,
        placement: Placement,
        threads: int,
        packages: Environment,
        shared: Parents | None = None,
    ) -> None:
        self._parents, self._is_alone = shared or Parents(), not shared
        self._packages, self._janitor = packages, self._parents.janitor
        home = self._janitor.folder
        self._folder = Path(tempfile.mkdtemp(prefix="", dir=home)) if shared else home
        try:
            self._parents.prepare(packages)
            self._snapshot = Snapshot(model, self._folder)
            self._launch = self._snapshot.launch(
                placement.name, threads, placement.gpus, placement.job, packages.python.is_servers
            )
        except BaseException:
            self._clean_up()
            raise
        self._parent: Parent | None = None
        self._restoring = asyncio.Lock()
        self._numbers = itertools.count(1)

    @property
    def parent_pid(self) -> int | None:
        return self._parent and self._parent.process.pid

    async def start(self) -> WorkerProcess:
        async with self._restoring:
            written = await asyncio.to_thread(self._snapshot.restore)
        while True:
            parent = self._parent = self._parents.get_or_start(self._launch, self._packages)
            parent.users.add(self)
            try:
                return await self._fork(parent, written)
            except DiedLoading:
                # A killed process looks alive until the kernel has torn it down. So the death of
                # a parent that worked earlier says nothing about this load, and a new one is tried.
                if not parent.has_answered:
                    raise

    async def _fork(self, parent: Parent, written: list[str]) -> WorkerProcess:
        folder = self._folder / str(next(self._numbers))
        gpu = min(range(self._launch.gpus), key=_workers_by_gpu.__getitem__, default=0)
        # The launch settings hold secrets, so pass them in memory and not as an argument or on
        # disk.
        with open(launch := os.memfd_create("launch"), "w", closefd=False) as given:
            given.write(json.dumps(asdict(replace(self._launch, written=written, first_gpu=gpu))))
            given.seek(0)
        ours, theirs = socket.socketpair()
        reading, writing = os.pipe()
        permits, output = Permits(), Output(reading)
        descriptors = [launch, theirs.detach(), os.dup(permits.fileno()), writing]
        _workers_by_gpu[gpu] += 1
        try:
            pid = await parent.ask({"fork": str(folder)}, descriptors)
            if pid is None:
                raise died_loading(await parent.wait(), parent.output)
        except BaseException:
            _workers_by_gpu[gpu] -= 1
            ours.close()
            permits.close()
            output.close()
            raise
        self._janitor.watch(pid)
        return WorkerProcess(pid, ours, permits, output, folder, parent, gpu)

    async def end(self, process: WorkerProcess) -> int | None:
        """Kills what is left of a worker and its programs. Returns its exit code, if known."""
        _workers_by_gpu[process.gpu] -= 1
        code = await process.parent.ask({"end": str(process.pid)}, [])
        if code is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        self._janitor.forget(process.pid)
        process.permits.close()
        process.output.close()
        asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, process.folder, True)
        return code

    async def close(self) -> None:
        if self._parent:
            self._parent.users.discard(self)
        await (self._parents.close() if self._is_alone else asyncio.to_thread(self._clean_up))

    def _clean_up(self) -> None:
        if self._is_alone:
            self._janitor.clean_up()
        else:
            shutil.rmtree(self._folder, ignore_errors=True)


def ending(code: int | None) -> str:
    """Describe how a process ended, as a phrase that follows "it"."""
    if code is None:
        return "ended"
    if code >= 0:
        return f"exited with status {code}"
    if code == -signal.SIGKILL:
        return "was killed, which most often means that the node ran out of memory"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"


def died_loading(code: int | None, output: Output) -> DiedLoading:
    return DiedLoading(
        f"The process died while loading: it {ending(code)}. {output.last_words}".strip()
    )
