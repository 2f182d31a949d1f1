"""Cost against body size, overload and the number of models: `python -m benchmarks.scaling`."""

import os
import statistics
from contextlib import suppress
from pathlib import Path

from . import load, measuring
from .servers import Server, Setting, application
from .workloads import DISTILBERT, ECHO, FAULTY, ROWS

_QUEUE = 32


def body_sizes(server: Server) -> None:
    processes = [p for p in server.processes() if "ServeReplica" in " ".join(p.cmdline())]
    for path in ("/models/faulty/invoke", "/faulty"):
        for size in (1, 10, 100):
            call = load.Call(path, os.urandom(size * 10**6), "application/octet-stream")
            for process in processes:
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
            before = sum(_peak_mb(process.pid) for process in processes)
            outcomes, _ = load.run(server.port, [call] * 5, 1)
            assert all(outcome.body == call.body for outcome in outcomes)
            each = statistics.median(outcome.seconds for outcome in outcomes) * 1000 / size
            peak = sum(_peak_mb(process.pid) for process in processes) - before
            print(f"{path}, {size} MB echoed: {each:.1f} ms a MB, peak {peak:.0f} MB", flush=True)


def _peak_mb(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1000


def overload(server: Server, name: str, bodies: list[bytes]) -> None:
    calls = [load.Call(f"/models/{name}/invoke", body) for body in bodies]
    shares, waits = [], []
    for _ in range(3):
        outcomes, seconds = load.run(server.port, calls, _QUEUE)
        assert {outcome.status for outcome in outcomes} == {200}
        peak = len(calls) / seconds
        outcomes, seconds = load.run_at_rate(server.port, calls * 10, 10 * peak)
        assert {outcome.status for outcome in outcomes} == {200, 503}
        shares.append(sum(outcome.status == 200 for outcome in outcomes) / seconds / peak)
        waits += [outcome.seconds * 1000 for outcome in outcomes if outcome.status == 503]
    print(
        f"{name} at ten times its {peak:.0f} requests/s: {statistics.median(shares):.0%} of its "
        f"peak, a 503 in {statistics.median(waits):.0f} ms, "
        f"replicas hold {server.memory_mb('ServeReplica'):.0f} MB",
        flush=True,
    )


def beside_overload(server: Server, name: str, bodies: list[bytes]) -> None:
    """One call in fifty goes to another model. Then callers leave, and a new burst follows."""
    calls = [load.Call(f"/models/{name}/invoke", body) for body in bodies]
    _, before = load.run(server.port, calls, _QUEUE // 2)
    mixed = calls * 5
    mixed[::50] = server.calls(len(mixed[::50]))
    outcomes, _ = load.run_at_rate(server.port, mixed, 10 * len(calls) / before)
    assert {outcome.status for outcome in outcomes[::50]} == {200}
    wait = statistics.median(outcome.seconds * 1000 for outcome in outcomes[::50])
    with suppress(TimeoutError):
        load.run(server.port, calls, _QUEUE // 2, limit_s=0.2)
    outcomes, after = load.run(server.port, calls, _QUEUE // 2)
    assert {outcome.status for outcome in outcomes} == {200}
    print(
        f"Beside that, another model answers in {wait:.0f} ms. After callers leave, a burst takes "
        f"{after / before:.2f}x as long",
        flush=True,
    )


def many_models() -> None:
    others = [application(f"m{number}", ECHO.folder) for number in range(19)]
    with (
        Server("rehost", ECHO, Setting(), others=others) as many,
        Server("rehost", ECHO, Setting()) as one,
    ):
        times: dict[Server, list[float]] = {one: [], many: []}
        many.suspend()
        for server in [one, many] * 5:
            server.resume()
            measuring.warm_up(server, ROWS[-1])
            outcomes, _ = load.run(server.port, server.calls(300), 1)
            times[server] += [outcome.seconds * 1000 for outcome in outcomes]
            server.suspend()
    few, twenty = map(statistics.median, times.values())
    print(f"One caller through the ingress: {few:.2f} ms beside 1 model, {twenty:.2f} ms beside 20")


def main() -> None:
    others = [
        application("faulty", FAULTY, "/faulty", max_queue=_QUEUE),
        application("text", DISTILBERT.folder, max_queue=_QUEUE),
    ]
    with Server("rehost", ECHO, Setting(), others=others) as server:
        overload(server, "faulty", [b'{"sleep": 0.025}'] * 200)
        overload(server, "text", DISTILBERT.bodies)
        beside_overload(server, "text", DISTILBERT.bodies)
        body_sizes(server)
    many_models()


if __name__ == "__main__":
    main()
