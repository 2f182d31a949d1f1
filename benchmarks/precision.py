"""DistilBERT in bfloat16 against float32, both on rehost: `python -m benchmarks.precision`."""

import json
import statistics

from . import load
from .commands import application
from .servers import Server, Setting
from .workloads import DISTILBERT, ECHO

PRECISIONS, ROUNDS, CALLERS = ("float32", "bfloat16"), 15, 32


def run(server: Server, name: str) -> tuple[float, list[dict[str, float]]]:
    calls = [load.Call(f"/models/{name}/invoke", body) for body in DISTILBERT.bodies]
    outcomes, seconds = load.run(server.port, calls, CALLERS)
    assert {outcome.status for outcome in outcomes} == {200}
    return len(calls) / seconds, [json.loads(outcome.body)[0] for outcome in outcomes]


def main() -> None:
    others = [application(name, DISTILBERT.folder, precision=name) for name in PRECISIONS]
    with Server("rehost", ECHO, Setting(), others=others) as server:
        exact, lowered = (run(server, name)[1] for name in PRECISIONS)
        rounds = [[run(server, name)[0] for name in PRECISIONS] for _ in range(ROUNDS)]
    slow, quick = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(b / a for a, b in rounds)  # of neighbours, since the machine drifts
    print(f"float32: {slow:.0f} requests/s; bfloat16: {quick:.0f}; median ratio {ratio:.2f}")
    pairs = [(a, b) for a, b in zip(exact, lowered, strict=True) if a["label"] == b["label"]]
    moved = max(abs(a["score"] - b["score"]) for a, b in pairs)
    print(f"{len(exact) - len(pairs)} of {len(exact)} labels changed, and scores by {moved:.3f}")


if __name__ == "__main__":
    main()
