"""A million mixed requests amid kills, hangs, scaling, releases and rollbacks: `make soak`."""

import argparse
import itertools
import json
import random
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import load, measuring
from .chaos import CHANGES, FAULTS, WORKERS, Chaos
from .commands import application
from .servers import Server, Setting
from .workloads import DISTILBERT, ECHO, FAULTY

REQUESTS_A_ROUND, CALLERS = 20_000, 48
_FAILURES = ("wrong", "unanswered", "innocent")
_IN_BATCHES = """

def predict_batch_fn(orders, model):
    return [predict_fn(order, model) for order in orders]
"""


@dataclass(frozen=True)
class Case:
    number: int
    call: load.Call
    status: int
    answer: Any  # for an error, a text that its body must hold


def case(number: int, chance: random.Random) -> Case:
    order: dict[str, Any] = {"n": number, "pad": "x" * int(chance.paretovariate(1) % 50_000)}
    draw, text = chance.random(), number % DISTILBERT.distinct
    frail = f"/models/{chance.choice(list(WORKERS))}/invoke"
    if draw < 0.002:
        call = load.Call("/models/text/invoke", DISTILBERT.bodies[text])
        return Case(number, call, 200, DISTILBERT.answers[text])
    if draw < 0.004:
        return Case(number, load.Call("/models/text/invoke", b"{"), 400, "JSON")
    if draw < 0.005:
        body = json.dumps(order | {"raise": 1}).encode()
        return Case(number, load.Call(frail, body), 500, f"by {number};")
    path = chance.choices([frail, "/models/default/invoke", "/direct"], [5, 3, 2])[0]
    call = load.Call(path, json.dumps(order).encode())
    return Case(number, replace(call, leaves=draw < 0.015), 200, order)


def judged(case: Case, outcome: load.CallOutcome, in_killed_workers: set[int]) -> str:
    if case.call.leaves:
        return "left"
    if not outcome.status:
        return "unanswered"
    if outcome.status in (502, 503, 504):
        return "begun in a killed process" if case.number in in_killed_workers else "innocent"
    if outcome.status != case.status:
        return "wrong"
    if case.status == 200:
        return "right" if measuring.same(json.loads(outcome.body), case.answer) else "wrong"
    return "right" if case.answer in outcome.body.decode() else "wrong"


def applications(folder: Path) -> list[dict[str, Any]]:
    batched = shutil.copytree(FAULTY, folder / "batched")
    with (batched / "code/inference.py").open("a") as script:
        script.write(_IN_BATCHES)
    args = {"timeout_s": 3, "batch": {"retry": True}, "env": {"JOURNALS": str(folder)}}
    return [
        application("text", DISTILBERT.folder),
        application("direct", ECHO.folder, "/direct"),
        *(
            application(name, batched if name == "batched" else FAULTY, workers=count, **args)
            for name, count in WORKERS.items()
        ),
    ]


def soak(
    server: Server, chaos: Chaos, events: Future[None], journals: Path, rounds: int, seed: int
) -> tuple[Counter[str], Counter[str]]:
    """Count the verdicts, and the failed requests by the event that last began before their end."""
    chance, tally, failed, memory = random.Random(seed), Counter[str](), Counter[str](), []
    for first in itertools.count(0, REQUESTS_A_ROUND):
        cases = [case(number, chance) for number in range(first, first + REQUESTS_A_ROUND)]
        outcomes, _ = load.run(server.port, [each.call for each in cases], CALLERS)
        texts = [(journals / str(pid)).read_text() for pid in list(chaos.killed)]
        begun = {int(number) for text in texts for number in text.split()}
        for each, outcome in zip(cases, outcomes, strict=True):
            tally[verdict := judged(each, outcome, begun)] += 1
            if verdict not in _FAILURES:
                continue
            failed[event := chaos.event_before(outcome.sent_at + outcome.seconds)] += 1
            if failed[event] <= 5:
                print(
                    f"{verdict} after {event}:", each.call.path, outcome.status, outcome.body[:200]
                )
        # Of the processes that last through the run.
        names = "ingress", "default", "text"
        memory.append([round(server.memory_mb(f"ServeReplica:{name}:")) for name in names])
        print(f"{dict(tally)}; MB of {', '.join(names)}: {memory[-1]}", flush=True)
        # The events end early only with an error, such as a server that does not recover.
        if events.done() or (len(memory) >= rounds and chaos.has_done_each):
            break
    print(f"Memory growth since the first round: {sum(memory[-1]) - sum(memory[0])} MB")
    return tally, failed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--rounds",
        type=int,
        default=50,
        help=f"of {REQUESTS_A_ROUND} requests, and more until each event has happened",
    )
    parser.add_argument("--events", nargs="+", choices=FAULTS + CHANGES, default=FAULTS + CHANGES)
    options = parser.parse_args()
    tempfile.tempdir = "/var/tmp"  # What a worker writes under /tmp, nobody else sees.
    # The stock model's answers take a while, and the events must not begin without traffic.
    print(f"Computed {len(DISTILBERT.answers)} answers with the stock model.", flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("rehost", ECHO, Setting(), others=applications(Path(folder))) as server,
        ThreadPoolExecutor() as threads,
    ):
        chaos = Chaos(server, options.seed, options.events)
        events = threads.submit(chaos.run)
        try:
            tally, failed = soak(server, chaos, events, Path(folder), options.rounds, options.seed)
        finally:
            chaos.stop.set()
        events.result()
    print(f"{tally.total()} requests, during {dict(chaos.done)}")
    print(". ".join(f"{name.capitalize()}: {tally[name]}" for name in _FAILURES))
    print(f"Failed requests, apart from those in a killed process: {failed.total()} {dict(failed)}")
    return int(failed.total() > 0)


if __name__ == "__main__":
    sys.exit(main())
