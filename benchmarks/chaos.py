"""Kills, hangs, scaling, releases and rollbacks, done to a running server one after another."""

import bisect
import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import psutil
import yaml

from . import load
from .control import PATIENCE_S, Control, until
from .servers import Server

WORKERS = {"plain": 1, "batched": 1, "several": 2}
FAULTS = ("kill_worker", "hang", "kill_replica")
CHANGES = (
    "reload",
    "scale",
    "release",
    "broken_release",
    "rollback",
    "canary_rollback",
    "promotion",
)


class Chaos:
    def __init__(self, server: Server, seed: int, events: Sequence[str]) -> None:
        self._server, self._chance = server, random.Random(seed)
        self._control, self._events = Control(server.port), list(events)
        self._timeline = [(0.0, "the start")]
        self.done: Counter[str] = Counter()
        self.killed: set[int] = set()  # workers
        self.stop = threading.Event()

    @property
    def has_done_each(self) -> bool:
        return all(self.done[event] for event in self._events)

    def run(self) -> None:
        """Do every event once in a random order, again and again until `stop` is set."""
        while True:
            for event in self._chance.sample(self._events, len(self._events)):
                if self.stop.wait(self._chance.uniform(1, 5)):
                    return
                self._timeline.append((time.perf_counter(), event))
                getattr(self, event)(self._chance.choice(list(WORKERS)))
                self._wait_until_settled()
                self.done[event] += 1

    def event_before(self, moment: float) -> str:
        return self._timeline[bisect.bisect(self._timeline, (moment,)) - 1][1]

    def kill_worker(self, name: str) -> None:
        self._hold(name).kill()

    def hang(self, name: str) -> None:
        worker = self._hold(name)
        until(lambda: not worker.is_running())

    def kill_replica(self, name: str) -> None:
        if self._describe(name)["replicas"] > 1:
            self.scale(name)
            self._wait_until_settled()
        # Held in the script, whose journal then tells exactly which requests had begun.
        workers = [self._hold(name) for _ in range(WORKERS[name])]
        next(each for each in workers[0].parents() if "ServeReplica" in each.cmdline()[0]).kill()

    def reload(self, name: str) -> None:
        self._command("rehost", "reload", name, "--url", f"http://127.0.0.1:{self._server.port}")

    def release(self, name: str) -> None:
        self._control.deploy(name, self._new_label(), "released")

    def broken_release(self, name: str) -> None:
        self._control.deploy(name, {"FAIL_LOAD": "1"}, "failed")

    def rollback(self, name: str) -> None:
        self.release(name)
        self._control.change(name, "rollback", "released")

    def canary_rollback(self, name: str) -> None:
        self._canary(name)
        self._control.change(name, "rollback", "rolled back")

    def promotion(self, name: str) -> None:
        self._canary(name)
        self._control.change(name, "promote", "released")

    def scale(self, name: str) -> None:
        """Change Ray's own setting in the Serve config, and apply the whole file."""
        path, wanted = self._server.folder / "serve.yaml", 3 - self._describe(name)["replicas"]
        config = yaml.safe_load(path.read_text())
        (application,) = [each for each in config["applications"] if each["name"] == name]
        application["deployments"] = [{"name": "model", "num_replicas": wanted}]
        path.write_text(yaml.safe_dump(config))
        self._command("serve", "deploy", str(path))
        until(lambda: self._describe(name)["replicas"] == wanted)

    def _canary(self, name: str) -> None:
        """Start a canary, change its share, and let it take traffic at both shares."""
        self._control.deploy(name, self._new_label(), "canary", canary=10)
        time.sleep(1)
        self._control.change(name, "promote", "canary", percent=50)
        time.sleep(1)

    def _new_label(self) -> dict[str, str]:
        return {"LABEL": f"release-{self._chance.getrandbits(32)}"}

    def _hold(self, name: str) -> psutil.Process:
        """A worker that is inside a request which never ends."""
        report = self._server.folder / f"held-{self._chance.random()}"
        order = json.dumps({"report_to": str(report), "sleep": 3600}).encode()
        call = load.Call(f"/models/{name}/invoke", order)
        threading.Thread(target=load.run, args=(self._server.port, [call], 1)).start()
        until(lambda: report.exists() and report.read_text())
        self.killed.add(pid := int(report.read_text()))
        return psutil.Process(pid)

    def _wait_until_settled(self) -> None:
        def is_settled() -> bool:
            found = [self._describe(each) for each in WORKERS]
            live = {worker["pid"] for each in found for worker in each.get("workerProcesses", [])}
            return not live & self.killed and all(
                (each["status"], each.get("workers")) == ("ready", WORKERS[each["modelName"]])
                and each.get("update") != "in progress"  # "failed" stays until the next release.
                for each in found
            )

        until(lambda: self._control.is_settled() and is_settled())

    def _describe(self, name: str) -> dict[str, Any]:
        with urlopen(f"http://127.0.0.1:{self._server.port}/models/{name}") as reply:
            return json.load(reply)

    def _command(self, program: str, *arguments: str) -> None:
        command = [Path(sys.executable).with_name(program), *arguments]
        subprocess.run(command, check=True, capture_output=True, timeout=PATIENCE_S)
