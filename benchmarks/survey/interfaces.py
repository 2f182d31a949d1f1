"""Times one model through each way in which users call it. Every answer is checked."""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from botocore.eventstream import EventStreamBuffer
from support import rehost, write

from .. import load
from ..servers import Server
from .case import Case

BUCKET = "survey"
_ROUND_S = 0.3


class Timing(NamedTuple):
    model: str
    interface: str
    size: str
    seconds: float
    plain_s: float = 0  # for the same work without a server, where there is such a thing


def _events(answer: bytes) -> bytes:
    (events := EventStreamBuffer()).add_data(answer)
    return b"".join(event.payload for event in events)


# By title: the path, and how to unwrap an answer.
_ROUTES: dict[str, tuple[str, Callable[[bytes], bytes]]] = {
    "invoke": ("/models/{}/invoke", bytes),
    "SageMaker": ("/endpoints/{}/invocations", bytes),
    "stream": ("/endpoints/{}/invocations-response-stream", _events),
    "TorchServe": ("/predictions/{}", bytes),
}


def command_s(*arguments: object) -> float:
    started = time.perf_counter()
    result = rehost(*arguments)
    if result.returncode:
        raise RuntimeError(f"rehost {arguments[0]} failed:\n{result.stdout}{result.stderr}")
    return time.perf_counter() - started


def config_of(case: Case, home: Path, with_model: bool = True) -> Path:
    """A Serve config with the model, and an asynchronous endpoint for it."""
    later = {"model": case.name, "async": {"output": f"s3://{BUCKET}/answers"}}
    ingress = {"name": "ingress", "route_prefix": "/", "import_path": "rehost.deployments:ingress"}
    ingress["args"] = {"endpoints": {f"{case.name}-later": later}}
    text = yaml.safe_dump({"applications": [ingress, *[case.application] * with_model]})
    return write(home, {f"{case.name}.yaml": text}) / f"{case.name}.yaml"


def served(server: Server, s3: Any, case: Case) -> Iterator[Timing]:
    routes = {"its own": (case.path, bytes)} if case.path else _ROUTES
    for size, body in case.bodies.items():
        expected = case.plain(body)
        plain_s = _median_s(lambda body=body: json.dumps(case.plain(body)))
        for title, (path, unwrap) in routes.items():
            call = load.Call(path.format(case.name), body.encode(), case.content_type)
            # The first call opens the connection, and lets the plain function's threads rest.
            calls = itertools.chain([call], (call for _ in _for_a_round()))
            outcomes = load.run(server.port, calls, 1)[0][1:]
            case.require_right(unwrap(outcomes[-1].body), expected)
            seconds = statistics.median(each.seconds for each in outcomes)
            yield Timing(case.title, title, size, seconds, plain_s)
        if not case.path:
            s3.put_object(Bucket=BUCKET, Key="body", Body=body)
            seconds = _median_s(lambda right=expected: _call_later(server, s3, case, right))
            yield Timing(case.title, "asynchronous", size, seconds, plain_s)


def transformed(case: Case, home: Path) -> Iterator[Timing]:
    """Each job has one file, and starts its own Ray."""
    for size, body in case.bodies.items():
        given = write(home / "transform", {"body": body}) / "body"
        options = ["--input", given, "--output", given.parent / "out", "--force"]
        options += ["--content-type", case.content_type, "--model", case.name]
        seconds = command_s("transform", config_of(case, home), *options)
        case.require_right((given.parent / "out/body.out").read_bytes(), case.plain(body))
        yield Timing(case.title, "transform", size, seconds)


def _call_later(server: Server, s3: Any, case: Case, expected: Any) -> None:
    headers = f"X-Amzn-SageMaker-InputLocation: s3://{BUCKET}/body\r\n"
    headers += f"X-Amzn-SageMaker-Content-Type: {case.content_type}\r\n"
    call = load.Call(f"/endpoints/{case.name}-later/async-invocations", b"", headers=headers)
    (receipt,), _ = load.run(server.port, [call], 1)
    assert receipt.status == 202, receipt
    deadline = time.monotonic() + 120
    while not (
        found := s3.list_objects_v2(Bucket=BUCKET, Prefix="answers/", Delimiter="/").get("Contents")
    ):
        assert time.monotonic() < deadline, f"{case.title} gave no asynchronous answer."
        time.sleep(0.02)
    place = {"Bucket": BUCKET, "Key": found[0]["Key"]}
    case.require_right(s3.get_object(**place)["Body"].read(), expected)
    s3.delete_object(**place)


def _median_s(work: Callable[[], object]) -> float:
    seconds = []
    for _ in _for_a_round():
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def _for_a_round() -> Iterator[None]:
    deadline = time.monotonic() + _ROUND_S
    while time.monotonic() < deadline:
        yield
