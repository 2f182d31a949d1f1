"""Cost against body size and the number of models: `python -m benchmarks.scaling`."""

import os
import statistics
from contextlib import ExitStack
from pathlib import Path

from . import load, measuring
from .commands import application
from .servers import Server, Setting
from .workloads import ECHO, FAULTY, ROWS


def body_sizes(server: Server) -> None:
    processes = server.titled("ServeReplica")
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


def many_models() -> None:
    names = [f"m{number}" for number in range(39)]
    plain = {"route_prefix": None, "import_path": "idle:app"}
    cases = {
        "alone": [],
        "beside 39 models": [application(name, ECHO.folder) for name in names],
        "beside 39 plain Serve deployments": [{"name": name, **plain} for name in names],
    }
    with ExitStack() as stack:
        times: dict[Server, list[float]] = {}
        for others in cases.values():
            server = stack.enter_context(Server("rehost", ECHO, Setting(), others=others))
            times[server] = []
            measuring.warm_up(server, ROWS[-1], 10)
            server.suspend()
        for server in [*times] * 5:
            server.resume()
            measuring.warm_up(server, ROWS[-1])
            outcomes, _ = load.run(server.port, server.calls(1000), 1)
            times[server] += [outcome.seconds * 1000 for outcome in outcomes]
            server.suspend()
    for case, own in zip(cases, times.values(), strict=True):
        print(f"One caller through the ingress, {case}: {statistics.median(own):.2f} ms")
    one, forty, _ = times
    print(f"1 model was ready after {one.startup_s:.0f} s, and 40 after {forty.startup_s:.0f} s")


def main() -> None:
    with Server(
        "rehost", ECHO, Setting(), others=[application("faulty", FAULTY, "/faulty")]
    ) as server:
        body_sizes(server)
    many_models()


if __name__ == "__main__":
    main()
