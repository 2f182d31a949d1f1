"""Starts and stops each server."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.request import urlopen

import psutil

from . import commands, dialects, load
from .workloads import HERE, Workload

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Setting:
    workers: int = 1
    threads: int = CORES
    batch: int = 1

    def __str__(self) -> str:
        return f"{self.workers} x {self.threads} threads, batch {self.batch}"


def settings_of(peer: str, workload: Workload, has_lone_caller: bool) -> list[Setting]:
    """One worker on all cores wins only with a lone caller."""
    a_core = Setting(CORES, 1)
    unbatched = [a_core, Setting(1, CORES)] if has_lone_caller else [a_core]
    if workload.task == "text-generation":
        return unbatched
    return {
        "gunicorn": [a_core],
        "MLServer": [Setting(1, 1, 32), Setting(CORES, 1, 32), a_core],
        "Infinity": [Setting(1, CORES, 8), Setting(1, CORES, 32)],
        "Hugging Face toolkit": unbatched,
        "Hugging Face image": unbatched,
    }.get(peer, [*unbatched, Setting(CORES, 1, 8)])


class Server:
    """A running server with one workload. `name` is a peer's, or "rehost"."""

    def __init__(
        self,
        name: str,
        workload: Workload,
        setting: Setting,
        variants: tuple[str, ...] = (),
        others: Sequence[dict[str, Any]] = (),
        prefix: Path | None = None,
        allowed_sources: Sequence[str] = (),
    ) -> None:
        self.allowed_sources = allowed_sources  # for models that are deployed while rehost runs
        self.name, self.workload, self.setting, self.variants = name, workload, setting, variants
        self.others = others  # further applications, for rehost
        self._prefix = prefix or commands.prefix_of(name)
        self.port = commands.free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="bench"))
        self.startup_s = 0.0
        self._workers_reached: dict[str, int] = {}

    def __enter__(self) -> Self:
        env = os.environ | {
            "PATH": f"{self._prefix}/bin:{os.environ['PATH']}",
            "PYTHONPATH": f"{HERE / 'peers'}:{self.folder / 'store/model/code'}",
            "TMPDIR": str(self.folder),
            "BENCH_WORKLOAD": self.workload.name,
            "BENCH_MODEL": str(self.workload.folder),
            "BENCH_SCRIPT": str(self.workload.script),
            "BENCH_PORT": str(self.port),
            **{f"BENCH_{key.upper()}": str(value) for key, value in vars(self.setting).items()},
        }
        if self.name != "rehost":
            env |= {
                "OMP_NUM_THREADS": str(self.setting.threads),
                "HF_TASK": self.workload.task or "",
                "DO_NOT_TRACK": "1",
            }
        command = commands.of(self)
        started = time.monotonic()
        with (self.folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=log, start_new_session=True
            )
        try:
            for variant in self.variants or ("default",):
                self.wait_for(self.calls(1, variant)[0])
            for other in self.others:
                self._wait_for_application(other)
        except BaseException:
            self.__exit__()
            raise
        self.startup_s = time.monotonic() - started
        return self

    def __exit__(self, *_: object) -> None:
        self.resume()
        processes = self.processes()
        self._process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(8)
        # HAProxy is started anew as each application goes, and may have lost its parent by now.
        for process in {*processes, *_of_session(self._process.pid)}:
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def suspend(self) -> None:
        """Even idle, Ray and a batching LitServe take enough of a core to slow another server."""
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(number)

    def calls(self, count: int, variant: str = "default") -> list[load.Call]:
        bodies = self.workload.bodies[:count]
        calls = [dialects.call(self.name, variant, self.workload, body) for body in bodies]
        return list(itertools.islice(itertools.cycle(calls), count))

    def describe(self, variant: str) -> dict[str, Any]:
        with urlopen(f"http://127.0.0.1:{self.port}/models/{variant}") as reply:
            return json.load(reply)

    def may_add_workers(self, variant: str) -> bool:
        if self.name != "rehost":
            return False
        model = self.describe(variant)
        return model["workers"] < self._workers_reached.get(variant, model["maxWorkers"])

    def note_workers(self, variant: str) -> None:
        """A later warm-up waits only for as many workers as the first one brought on."""
        if self.name == "rehost":
            self._workers_reached.setdefault(variant, self.describe(variant)["workers"])

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def memory_mb(self, title: str = "") -> float:
        """Proportional set size, which counts a shared page once."""
        total = 0
        for process in self.titled(title):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total / 1e6

    def titled(self, title: str) -> set[psutil.Process]:
        """The processes with this in their title, and those that they started."""
        found = set()
        for process in self.processes():
            with suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    found |= {process, *process.children(recursive=True)}
        return found

    def wait_for(self, call: load.Call, statuses: Sequence[int] = (200,)) -> None:
        self._wait_until(lambda: load.run(self.port, [call], 1)[0][0].status in statuses)

    def _wait_for_application(self, config: dict[str, Any]) -> None:
        name = config["name"]
        if "args" in config:  # It is one of rehost's.
            self.wait_for(load.Call(f"/models/{name}/invoke", b'{"inputs": "a"}'), (200, 400, 500))
        else:
            self._wait_until(lambda: bool(self.titled(f"ServeReplica:{name}:")))

    def _wait_until(self, has_started: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 400
        while not has_started():
            if time.monotonic() > deadline or self._process.poll() is not None:
                raise RuntimeError(
                    f"{self.name} did not start:\n{(self.folder / 'log').read_text()[-3000:]}"
                )
            time.sleep(0.1)


def _of_session(leader: int) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with suppress(ProcessLookupError):
            if os.getsid(process.pid) == leader:
                yield process
