"""100,000 mixed requests while replicas crash and hang: `python -m benchmarks.soak`."""

import json
import random
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

from . import load, measuring
from .servers import Server, Setting, application
from .workloads import DISTILBERT, ECHO, FAULTY

ROUNDS, REQUESTS_A_ROUND, CALLERS = 10, 10_000, 48
_OUTAGE = (502, 503, 504)


@dataclass(frozen=True)
class Case:
    call: load.Call
    status: int = 200
    answer: Any = None  # for an error, a text that its body must hold


def cases(first: int, fault: dict[str, Any]) -> list[Case]:
    chance, made = random.Random(first), []
    for number in range(first, first + REQUESTS_A_ROUND):
        order: dict[str, Any] = {"n": number, "pad": "x" * int(chance.paretovariate(1) % 50_000)}
        draw, text = chance.random(), number % DISTILBERT.distinct
        if number == first + REQUESTS_A_ROUND // 4:
            made.append(Case(_call("faulty", order | fault), 0))
        elif draw < 0.01:
            call = load.Call("/models/text/invoke", DISTILBERT.bodies[text])
            made.append(Case(call, 200, DISTILBERT.answers[text]))
        elif draw < 0.02:
            made.append(Case(load.Call("/models/text/invoke", b"{"), 400, "JSON"))
        elif draw < 0.025:
            made.append(Case(_call("faulty", order | {"raise": 1}), 500, f"by {number};"))
        elif draw < 0.04:
            made.append(Case(_call("faulty", order), 200, order))
        elif draw < 0.3:
            made.append(Case(load.Call("/direct", json.dumps(order).encode()), 200, order))
        else:
            made.append(Case(_call("default", order), 200, order))
    return made


def _call(model: str, order: dict[str, Any]) -> load.Call:
    return load.Call(f"/models/{model}/invoke", json.dumps(order).encode())


def judged(case: Case, outcome: load.Outcome) -> str:
    if not outcome.status:
        return "unanswered"
    if "faulty" in case.call.path and outcome.status in _OUTAGE:
        return "told of the outage"
    if outcome.status != case.status:
        return "wrong"
    if case.status == 200:
        return "right" if measuring.same(json.loads(outcome.body), case.answer) else "wrong"
    return "right" if case.answer in outcome.body.decode() else "wrong"


def main() -> int:
    others = [application("text", DISTILBERT.folder), application("faulty", FAULTY, timeout_s=3)]
    tally: Counter[str] = Counter()
    memory = []
    with Server("rehost", ECHO, Setting(), others=others) as server:
        for number in range(ROUNDS):
            planned = cases(
                number * REQUESTS_A_ROUND, {"sleep": 60} if number % 2 else {"crash": 1}
            )
            outcomes, _ = load.run(server.port, [case.call for case in planned], CALLERS)
            tally.update(map(judged, planned, outcomes))
            server.wait_for(_call("faulty", {}))
            memory.append(round(server.memory_mb("ServeReplica")))
            print(
                f"After {tally.total()}: {dict(tally)}, replicas hold {memory[-1]} MB", flush=True
            )
    print(f"Wrong: {tally['wrong']}. Unanswered: {tally['unanswered']}.")
    print(f"Memory growth since the first round: {memory[-1] - memory[0]} MB")
    return int(bool(tally["wrong"] or tally["unanswered"]))


if __name__ == "__main__":
    sys.exit(main())
