"""How soon a rollback takes effect, and what an idle reconciler costs, beside many models."""

import argparse
import itertools
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from . import load
from .commands import application
from .control import Control, until
from .servers import Server, Setting
from .workloads import ECHO, HERE

CALLERS = 4
_NAME, _CANARY = "m0", b"canary"
# The callers go on for this long after a rollback. A later answer by the canary would be missed.
_WATCH_S = 5
_IDLE_PROCESSES = {
    "The reconciler": "ServeReplica:ingress:control",
    "Serve's controller": "ServeController",
}


def idle_shares(server: Server, seconds: float) -> dict[str, float]:
    """Each process's CPU time, as a share of one core."""
    # Unpacking fails if a title matches no process, which would otherwise measure as 0%.
    processes = {}
    for label, title in _IDLE_PROCESSES.items():
        (processes[label],) = server.titled(title)

    def used_s() -> dict[str, float]:
        return {label: sum(each.cpu_times()[:2]) for label, each in processes.items()}

    before = used_s()
    time.sleep(seconds)
    return {label: (used - before[label]) / seconds for label, used in used_s().items()}


def roll_back_a_canary(server: Server, control: Control) -> tuple[float, list[load.CallOutcome]]:
    """The seconds from the rollback call to the canary's last answer, and every outcome."""
    call, stop = load.Call(f"/models/{_NAME}/invoke", b"{}"), threading.Event()
    control.deploy(_NAME, {"LABEL": _CANARY.decode()}, "canary", canary=50)
    with ThreadPoolExecutor() as threads:
        calls = itertools.takewhile(lambda _: not stop.is_set(), itertools.repeat(call))
        traffic = threads.submit(load.run, server.port, calls, CALLERS)
        try:
            time.sleep(2)
            called_at = time.perf_counter()
            control.change(_NAME, "rollback", "rolled back")
            time.sleep(_WATCH_S)
        finally:
            stop.set()
    outcomes, _ = traffic.result()
    answered_at = [each.sent_at + each.seconds for each in outcomes if each.body == _CANARY]
    if not answered_at:
        raise RuntimeError("The canary answered no request.")
    until(lambda: not server.titled(f"ServeReplica:{_NAME}@canary"))
    return max(answered_at) - called_at, outcomes


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.releases", description=__doc__)
    parser.add_argument("--models", type=int, default=40, help="at least 2")
    parser.add_argument("--rollbacks", type=int, default=5)
    parser.add_argument("--idle-s", type=float, default=60, help="how long to measure the CPU")
    options = parser.parse_args()
    if options.models < 2 or options.rollbacks < 1 or options.idle_s <= 0:
        parser.error("It takes at least 2 models, 1 rollback and some idle time.")
    others = [application(f"m{n}", HERE / "models/labelled") for n in range(options.models - 1)]
    with Server("rehost", ECHO, Setting(), others=others) as server:
        print(f"{options.models} models were ready after {server.startup_s:.0f} s.", flush=True)
        control = Control(server.port)
        until(control.is_settled)
        time.sleep(options.idle_s / 4)  # The work of starting tails off.
        for label, share in idle_shares(server, options.idle_s).items():
            print(f"{label}, idle: {share:.1%} of a core", flush=True)
        runs = [roll_back_a_canary(server, control) for _ in range(options.rollbacks)]
    delays_ms = [1000 * seconds for seconds, _ in runs]
    statuses = [each.status for _, outcomes in runs for each in outcomes]
    failed = len(statuses) - statuses.count(200)
    print(
        "From the rollback call to the canary's last answer: a median of "
        f"{statistics.median(delays_ms):.0f} ms, and at most {max(delays_ms):.0f} ms\n"
        f"Failed requests: {failed} of {len(statuses)}"
    )
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
