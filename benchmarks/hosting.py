"""How long the hosting API takes to describe and list among many endpoints, and what that costs a
model's callers.
"""

import argparse
import itertools
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import boto3
import urllib3

from . import load
from .commands import application
from .control import Control
from .servers import Server, Setting
from .workloads import ECHO, HERE

ROUNDS, ROUND_S, CALLS_A_SECOND = 5, 6, 10


def timed_ms(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - began)


def post(url: str, operation: str, request: dict[str, object]) -> None:
    headers = {"X-Amz-Target": f"SageMaker.{operation}"}
    if (reply := urllib3.request("POST", url, json=request, headers=headers)).status != 200:
        raise RuntimeError(f"{operation} gave {reply.status}: {reply.data!r}")


def inference_ms(server: Server, beside: Sequence[Callable[[], object]]) -> list[float]:
    """One caller's latencies, while these calls are made in turn."""
    stop = threading.Event()
    calls = itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(server.calls(1)))
    with ThreadPoolExecutor() as threads:
        traffic = threads.submit(load.run, server.port, calls, 1)
        try:
            for number in range(ROUND_S * CALLS_A_SECOND):
                took_ms = timed_ms(beside[number % len(beside)]) if beside else 0
                time.sleep(max(1 / CALLS_A_SECOND - took_ms / 1000, 0))
        finally:
            stop.set()
    outcomes, _ = traffic.result()
    if failed := [each for each in outcomes if each.status != 200]:
        raise RuntimeError(f"{len(failed)} requests failed.")
    return [1000 * each.seconds for each in outcomes]


def summary(times_ms: list[float]) -> str:
    p99 = statistics.quantiles(times_ms, n=100)[98]
    return f"a median of {statistics.median(times_ms):.2f} ms, and a p99 of {p99:.2f} ms"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hosting", description=__doc__)
    parser.add_argument("--endpoints", type=int, default=200)
    names = [f"e{number}" for number in range(parser.parse_args().endpoints)]
    others = [application("shared", HERE / "models/labelled")]
    with Server("rehost", ECHO, Setting(), others=others) as server:
        control = Control(server.port)
        # They share one model, since a replica for each would not fit on a small machine.
        variants = {variant: {"model": "shared"} for variant in "AB"}
        control.deploy_endpoints({name: {"variants": variants} for name in names})
        url = f"http://127.0.0.1:{server.port}"
        keys = {"aws_access_key_id": "any", "aws_secret_access_key": "any"}
        client = boto3.client("sagemaker", "us-east-1", endpoint_url=url, **keys)
        for name in names:
            arn = client.describe_endpoint(EndpointName=name)["EndpointArn"]
            client.add_tags(ResourceArn=arn, Tags=[{"Key": "team", "Value": name}])
        each_name = itertools.cycle(names)
        calls = {
            "DescribeEndpoint": lambda: client.describe_endpoint(EndpointName=next(each_name)),
            "ListEndpoints, a page of 100": lambda: client.list_endpoints(MaxResults=100),
        }
        for label, call in calls.items():
            print(f"{label}: {summary([timed_ms(call) for _ in range(200)])}", flush=True)
        # boto3's own work would hold up the caller, which shares this process.
        plain = [
            partial(post, url, "DescribeEndpoint", {"EndpointName": names[0]}),
            partial(post, url, "ListEndpoints", {"MaxResults": 100}),
        ]
        alone, beside = [], []
        for _ in range(ROUNDS):
            alone += inference_ms(server, [])
            beside += inference_ms(server, plain)
    print(f"An echo alone: {summary(alone)}")
    print(f"Beside {CALLS_A_SECOND} such calls a second: {summary(beside)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
