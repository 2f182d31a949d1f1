"""Where rehost's CPU goes on each row of the comparison: `python -m benchmarks.profiling`."""

import argparse
import re
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from . import load, measuring
from .servers import Server, Setting
from .workloads import ROWS, Row

_SECONDS = 10  # Ray's agent exports its metrics once in this time.
_TRIES = 8
_IDLE_S = 0.1  # More CPU than this, in processes that serve nothing, is a worker's load.
_OWNERS = ("rehost", "model", "Ray", "HAProxy", "client")
# Whose the code is that is not rehost's, in each part of the server that runs both.
_OTHERS = {"ingress": "Ray", "replica": "Ray", "workers": "model"}
_SAMPLE = re.compile(r"^thread \((\d+)\)[^;\n]*;(.+) (\d+)$", re.MULTILINE)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profiling", description=__doc__)
    names = list(dict.fromkeys(row.workload.name for row in ROWS))
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--functions", type=int, default=0, help="list this many of each process")
    options = parser.parse_args()
    print(f"| Row | CPU ms a request | {' | '.join(_OWNERS)} | Cores busy |")
    print("|---" + "|--:" * (len(_OWNERS) + 2) + "|")
    for name in options.workloads:
        rows = [row for row in ROWS if row.workload.name == name]
        variants = tuple(dict.fromkeys(row.variant for row in rows))
        with Server("rehost", rows[0].workload, Setting(), variants) as server:
            for row in rows:
                measuring.warm_up(server, row)
                _profile(server, row, options.functions)


def _profile(server: Server, row: Row, functions: int) -> None:
    """The kernel counts each thread's time. A second, sampled run shares that out by owner."""
    for _ in range(_TRIES):
        workers = _workers(server, row)
        before = _cpu_s({psutil.Process(), *server.processes()})
        count, seconds = _load(server, row)
        parts = _parts(server, row)
        spent = {part: _cpu_s(processes) - before for part, processes in parts.items()}
        if parts["workers"] == workers and spent.pop("not serving").total() < _IDLE_S:
            break
        print(f"{row.name}: a worker was loading, so it runs again.", file=sys.stderr)
    else:
        raise RuntimeError(f"The workers of {row.name!r} did not settle in {_TRIES} runs.")
    frames = _sample(server, row, parts["ingress"] | parts["replica"] | parts["workers"])
    by_owner = Counter[str]()
    for part, threads in spent.items():
        by_frame = Counter[str]()
        for thread, cpu_s in threads.items():
            seen = frames.get(thread, Counter(["threads without Python"]))
            by_frame.update({frame: cpu_s * n / seen.total() for frame, n in seen.items()})
        for frame, cpu_s in by_frame.items():
            by_owner["rehost" if _is_ours(frame) else _OTHERS.get(part, part)] += cpu_s
        if functions and part in _OTHERS:
            print(f"{part}: {by_frame.total() / count * 1e6:.0f} us a request")
            for frame, cpu_s in by_frame.most_common(functions):
                print(f"{cpu_s / count * 1e6:10.0f} us  {frame}")
    total = by_owner.total()
    shares = " | ".join(f"{by_owner[owner] / total:.0%}" for owner in _OWNERS)
    cells = f"{total / count * 1000:.2f} | {shares} | {total / seconds:.1f}"
    print(f"| {row.name} | {cells} |", flush=True)


def _parts(server: Server, row: Row) -> dict[str, set[psutil.Process]]:
    model = server.titled(f"ServeReplica:{row.variant}:")
    ingress = server.titled("ServeReplica:ingress:ingress")
    replica = {process for process in model if process.parent() not in model}
    workers = _workers(server, row)
    parts = {
        "client": {psutil.Process()},
        "HAProxy": {process for process in server.processes() if process.name() == "haproxy"},
        "ingress": ingress,
        "replica": replica,
        "workers": workers,
        "not serving": model - replica - workers,  # the parent, the janitor, a worker that loads
    }
    return parts | {"Ray": set(server.processes()).difference(*parts.values())}


def _workers(server: Server, row: Row) -> set[psutil.Process]:
    return {psutil.Process(each["pid"]) for each in server.describe(row.variant)["workerProcesses"]}


def _cpu_s(processes: set[psutil.Process]) -> Counter[int]:
    """By thread."""
    found = Counter[int]()
    for process in processes:
        with suppress(psutil.Error):
            found.update({each.id: each.user_time + each.system_time for each in process.threads()})
    return found


def _load(server: Server, row: Row) -> tuple[int, float]:
    calls, count, started = server.calls(row.requests, row.variant), 0, time.monotonic()
    while time.monotonic() - started < _SECONDS:
        outcomes, _ = load.run(server.port, calls, row.callers)
        assert all(outcome.status == 200 for outcome in outcomes)
        count += len(calls)
    return count, time.monotonic() - started


def _sample(server: Server, row: Row, processes: set[psutil.Process]) -> dict[int, Counter[str]]:
    """How often each thread was found at work in each function."""
    files = {process.pid: server.folder / f"stacks-{process.pid}" for process in processes}
    record = [Path(sys.prefix, "bin/py-spy"), "record", "--nonblocking", "--format", "raw"]
    record += ["--threads", "--full-filenames", "--function"]
    samplers = [
        subprocess.Popen([*record, "--pid", str(pid), "--output", file], stdout=subprocess.DEVNULL)
        for pid, file in files.items()
    ]
    try:
        _load(server, row)
    finally:
        for sampler in samplers:
            sampler.send_signal(signal.SIGINT)
            sampler.wait()
    frames = defaultdict[int, Counter[str]](Counter)
    for file in filter(Path.exists, files.values()):  # An idle worker leaves none.
        for thread, stack, samples in _SAMPLE.findall(file.read_text()):
            frames[int(thread)][_responsible(stack)] += int(samples)
    return frames


def _responsible(stack: str) -> str:
    """The innermost frame that is not of Python's standard library."""
    frames = stack.split(";")
    outside = (each for each in reversed(frames) if "site-packages" in each or "/lib/" not in each)
    return next((each for each in outside if "(<" not in each), frames[-1])


def _is_ours(frame: str) -> bool:
    return "site-packages" not in frame and ("/handlers/" in frame or "/deployments/" in frame)


if __name__ == "__main__":
    main()
