"""One timed run against one server, with every answer checked."""

import json
import statistics
import time
from typing import Any

import psutil

from . import load
from .servers import CORES, Server
from .workloads import Row

TOLERANCE = 1e-4
# A virtual machine's host can take half of the cores for a minute, from whichever server is up.
_MOST_STOLEN, _TRIES = 0.04, 4


class WrongAnswer(Exception):
    pass


def same(found: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        return isinstance(found, dict) and same(sorted(found.items()), sorted(expected.items()))
    if isinstance(expected, list | tuple):
        return len(found) == len(expected) and all(map(same, found, expected))
    return abs(found - expected) <= TOLERANCE if isinstance(expected, float) else found == expected


def measure(server: Server, row: Row, share: float = 1) -> dict[str, float]:
    """The first run that the host left in peace, or else the least disturbed."""
    runs = [_run(server, row, share)]
    while runs[-1]["stolen"] > _MOST_STOLEN and len(runs) < _TRIES:
        runs.append(_run(server, row, share))
    return min(runs, key=lambda run: run["stolen"])


def _stolen_s() -> float:
    return getattr(psutil.cpu_times(), "steal", 0) / (psutil.cpu_count() or 1)


def _run(server: Server, row: Row, share: float) -> dict[str, float]:
    calls = server.calls(int(row.requests * share), row.variant)
    before = _stolen_s()
    outcomes, seconds = load.run(server.port, calls, row.callers)
    stolen = (_stolen_s() - before) / seconds
    answers = row.workload.answers
    for index, outcome in enumerate(outcomes):
        if outcome.status != 200 or not same(
            json.loads(outcome.body), answers[index % len(answers)]
        ):
            raise WrongAnswer(
                f"{server.name} answered {index} wrongly: {outcome.status} {outcome.body[:300]}"
            )
    latencies = sorted(outcome.seconds * 1000 for outcome in outcomes)
    return {
        "per_s": len(calls) / seconds,
        "median_ms": statistics.median(latencies),
        "p99_ms": latencies[int(len(latencies) * 0.99)],
        "stolen": stolen,
    }


def warm_up(server: Server, row: Row) -> None:
    """Long enough for a second worker to load, and for Java to compile its hot paths."""
    until = time.monotonic() + 3
    while time.monotonic() < until:
        load.run(server.port, server.calls(row.requests // 16, row.variant), row.callers)


def matrix_rate() -> float:
    """This machine's best float32 rate, in GFLOP/s, over torch's two matrix kernels."""
    import torch

    torch.set_num_threads(CORES)
    rows, weight = torch.randn(1024, 768), torch.randn(3072, 768)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(rows))
    kernels = [
        lambda: rows @ weight.T,
        lambda: torch.ops.mkldnn._linear_pointwise(rows, packed, None, "none", [], ""),
    ]
    best = float("inf")
    for kernel in kernels * 15:
        started = time.perf_counter()
        kernel()
        best = min(best, time.perf_counter() - started)
    return 2 * len(rows) * weight.numel() / best / 1e9


def gflop_per_request(row: Row) -> float:
    """The matrix work that rehost must do for this row's mean request."""
    import transformers

    if row.workload.name == "resnet":
        return 2 * 4.09  # ResNet-50's multiply-adds at 224 x 224, in billions
    tokenizer = transformers.AutoTokenizer.from_pretrained(row.workload.folder)
    config = transformers.AutoConfig.from_pretrained(row.workload.folder)
    texts = [json.loads(body)["inputs"] for body in row.workload.bodies[: row.requests]]
    tokens = statistics.mean(len(ids) for ids in tokenizer(texts)["input_ids"])
    # A layer has 12 square matrices. A classifier's last needs only 2 for most tokens.
    squares = 12 * config.num_hidden_layers * tokens
    if row.workload.task == "text-classification":
        squares -= 10 * (tokens - 1)
    return 2 * squares * config.hidden_size**2 / 1e9
