"""Finds each peer's best setting, then alternates the best peers with rehost."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from . import commands, environments, load, measuring, report, servers
from .servers import Server, Setting
from .workloads import DISTILBERT, HERE, ROWS, STATE, Row, Workload

Result = dict[str, Any]

# Where the model costs nothing, Java's compiler must have done its work.
FIRST_WARM_UP_S = {"echo": 10}
# A quick model's run lasts seconds, so one noisy minute could decide the median of a few.
QUICK_ROW_S = 30


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    workloads = {row.workload.name: row.workload for row in ROWS}
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument(
        "--peers", nargs="*", choices=environments.PACKAGES, default=list(environments.PACKAGES)
    )
    parser.add_argument(
        "--finalists", type=int, default=1, help="peers a row that alternate with rehost"
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="the fewest; 0 ends after the survey of the peers"
    )
    parser.add_argument("--resume", action="store_true", help="keep what an earlier run measured")
    parser.add_argument("--installed", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.installed:
        STATE.mkdir(exist_ok=True)
        for name in ("rehost", *options.peers):
            environments.install(name)
        for name in options.workloads:
            print(f"{name}: {len(workloads[name].answers)} reference answers", flush=True)
            commands.checked_args(workloads[name], "--load")  # It installs the model's packages.
        command = [HERE.parent / ".ci/offline", sys.executable, "-m", "benchmarks", "--installed"]
        sys.exit(subprocess.run([*command, *sys.argv[1:]]).returncode)

    saved = STATE / "results.json"
    results = (
        json.loads(saved.read_text())
        if options.resume and saved.exists()
        else {"survey": {}, "final": {}}
    )
    for workload in (workloads[name] for name in options.workloads):
        rows = [row for row in ROWS if row.workload is workload]
        for peer in (each for each in workload.peers if each in options.peers):
            for setting in servers.settings_of(peer, workload, any(row.by_latency for row in rows)):
                if (key := f"{workload.name}|{peer}|{setting}") in results["survey"]:
                    continue
                try:
                    results["survey"][key] = survey(peer, setting, workload, rows)
                except measuring.WrongAnswer as error:
                    print(f"{key} is left out: {error}", flush=True)
                    continue
                print(key, results["survey"][key], flush=True)
                saved.write_text(json.dumps(results))
        if options.rounds:
            surveyed = [
                each for each in results["survey"].values() if each["server"] in options.peers
            ]
            results["final"] |= final(workload, rows, surveyed, options.finalists, options.rounds)
            saved.write_text(json.dumps(results))
            if workload is DISTILBERT and "Ray Serve" in options.peers:
                results["footprint"] = footprint(rows[0], options.rounds)
                saved.write_text(json.dumps(results))
    if options.rounds:
        report.write(results)


def survey(peer: str, setting: Setting, workload: Workload, rows: list[Row]) -> Result:
    with Server(peer, workload, setting) as server:
        measuring.warm_up(server, rows[0], FIRST_WARM_UP_S.get(workload.name, 2))
        # Peers have no variants, so rows with equal load share a run.
        by_load = {row.callers: row for row in rows}
        runs = {callers: measuring.measure(server, row, 0.25) for callers, row in by_load.items()}
        return {
            "server": peer,
            "setting": vars(setting),
            "rows": {row.name: runs[row.callers] for row in rows},
            "startup_s": server.startup_s,
            "memory_mb": server.memory_mb(),
        }


def final(
    workload: Workload, rows: list[Row], surveyed: list[Result], finalists: int, rounds: int
) -> Result:
    with ExitStack() as stack:
        variants = tuple(dict.fromkeys(row.variant for row in rows))
        rehost = stack.enter_context(Server("rehost", workload, Setting(), variants))
        measuring.warm_up(rehost, rows[0])
        facts = {"startup_s": rehost.startup_s, "memory_mb": rehost.memory_mb()}
        print(rehost.describe(rows[0].variant).get("acceleration"), flush=True)
        rehost.suspend()
        running: dict[tuple[str, Setting], Server] = {}
        results = {}
        for row in rows:
            contestants = [rehost]
            for entry in report.best_settings(row, surveyed)[: len(row.against) or finalists]:
                key = entry["server"], Setting(**entry["setting"])
                if key not in running:
                    running[key] = stack.enter_context(Server(key[0], workload, key[1]))
                    measuring.warm_up(running[key], row, FIRST_WARM_UP_S.get(workload.name, 2))
                    running[key].suspend()
                contestants.append(running[key])
            runs = alternate(contestants, row, rounds)
            results[row.name] = {
                server.name: medians(own)
                for server, own in zip(contestants, zip(*runs, strict=True), strict=True)
            }
            results[row.name]["rehost"] |= facts
            print(row.name, results[row.name], flush=True)
    return results


def footprint(row: Row, rounds: int) -> Result:
    """Each is started anew in every round. Its memory is read after it has served a load."""
    runs: dict[str, list[Result]] = {"rehost": [], "Ray Serve": []}
    for name in [*runs] * rounds:
        with Server(name, row.workload, Setting()) as server:
            load.run(server.port, server.calls(64), 1)
            runs[name].append({"startup_s": server.startup_s, "memory_mb": server.memory_mb()})
    return {name: medians(own) for name, own in runs.items()}


def medians(runs: Sequence[Result]) -> Result:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def alternate(contestants: list[Server], row: Row, rounds: int) -> list[list[Result]]:
    until = time.monotonic() + (0 if row.workload.hub_model else QUICK_ROW_S)
    runs: list[list[Result]] = []
    while len(runs) < rounds or time.monotonic() < until:
        runs.append([take_turn(server, row) for server in contestants])
        print(row.name, [round(run["per_s"], 1) for run in runs[-1]], flush=True)
    return runs


def take_turn(server: Server, row: Row) -> dict[str, float]:
    server.resume()
    measuring.warm_up(server, row)
    run = measuring.measure(server, row)
    server.suspend()
    return run


if __name__ == "__main__":
    main()
