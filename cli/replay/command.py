"""Sends the requests, and reports the outcome."""

import time
from collections.abc import Sequence
from itertools import islice
from typing import Any

from ...handlers.comparing import Comparison
from .. import output
from ..client import Client, Reply, require_reached
from . import captures, verdict
from .captures import Recorded
from .verdict import Chance, Mismatch, Sender

_SHOWN = 10
_EXIT_STATUS = {"same": 0, "differs": 1, "differs under load": 1, "random": 3}
_MEANING = {
    "same": "",
    "differs": "",
    "differs under load": (
        "Sent alone, those that were tried again are right. If the model has batch.merge, its "
        "script keeps state between requests: turn that off. For 503s, lower --concurrency."
    ),
    "random": (
        "The model answers one request differently each time, and all else is the same. Seed it, "
        "or leave those values out with --ignore."
    ),
}


def run(
    capture: str,
    url: str,
    against: str | None,
    concurrency: int,
    tolerance: float,
    ignore: Sequence[str],
    limit: int | None,
    timeout: float,
    as_json: bool,
) -> int:
    requests = list(islice(captures.read(capture), limit))
    if not requests:
        raise output.Unable(f"{capture} holds no request. In a folder, only *.jsonl is read.")
    if not against and (bare := next((each for each in requests if not each.expected), None)):
        raise output.Unable(f"{bare.place} records no answer. Name a server with --against.")
    send = _sender(url, Client(timeout, concurrency))
    reference = _sender(against, Client(timeout, concurrency, with_key=False)) if against else None
    # Call one server after the other, so that neither's latency includes the other's work.
    found, speed = _send_all(send, url, requests, concurrency)
    speeds = [speed]
    expected = [each.expected for each in requests if each.expected]
    if reference and against:
        expected, speed = _send_all(reference, against, requests, concurrency)
        speeds.append(speed)
    compare = Comparison(tolerance, ignore)
    mismatches = [
        Mismatch(request, wanted, differences)
        for request, wanted, reply in zip(requests, expected, found, strict=True)
        if (differences := compare(wanted, reply))
    ]
    outcome, chance = verdict.judge(mismatches, compare, send, reference)
    report = {
        "verdict": outcome,
        "requests": len(requests),
        "same": len(requests) - len(mismatches),
        "errors": sum(not 0 < reply.status < 400 for reply in found),
        "random_fields": chance.fields,
        "latency": speeds,
        "differences": _first_differences(mismatches, chance),
    }
    if report["errors"] == len(requests) and outcome == "same":
        raise output.Unable(
            f"Every request was refused, so nothing was compared. The first reply: "
            f"{found[0].status} {found[0].body[:300].decode(errors='replace')}"
        )
    (output.as_json if as_json else _print)(report)
    return _EXIT_STATUS[outcome]


def _sender(url: str, client: Client) -> Sender:
    def send(request: Recorded) -> Reply:
        headers = dict(request.headers)
        reply = client.send(url, request.body, headers)
        # The URL may be of one model, or of an endpoint whose variants have other names.
        is_unknown = reply.status == 400 and b"TargetVariant" in reply.body
        if is_unknown and headers.pop(captures.VARIANT, None):
            return client.send(url, request.body, headers)
        return reply

    return send


def _send_all(
    send: Sender, url: str, requests: list[Recorded], concurrency: int
) -> tuple[list[Reply], dict[str, Any]]:
    started = time.perf_counter()
    first = send(requests[0])
    require_reached(first, url)
    replies = [first, *output.with_progress("Sending", send, requests[1:], concurrency)]
    times = sorted(reply.seconds * 1000 for reply in replies if reply.status)
    return replies, {
        "url": url,
        "per_s": round(len(replies) / (time.perf_counter() - started), 1),
        "median_ms": round(times[len(times) // 2], 1),
        "p99_ms": round(times[len(times) * 99 // 100], 1),
    }


def _first_differences(mismatches: list[Mismatch], chance: Chance) -> list[dict[str, str]]:
    """Return up to three differences per request, with those that randomness explains last."""
    ranked = (
        (mismatch.request.place, each)
        for by_chance in (False, True)
        for mismatch in mismatches
        for each in [d for d in mismatch.differences if chance.explains(d) == by_chance][:3]
    )
    return [
        {
            "request": place,
            "path": each.path,
            "expected": _short(each.expected),
            "found": _short(each.found),
        }
        for place, each in islice(ranked, _SHOWN)
    ]


def _short(value: Any) -> str:
    shown = repr(value)
    return shown if len(shown) <= 240 else f"{shown[:240]}..."


def _print(report: dict[str, Any]) -> None:
    answers = output.count(report["requests"], "answer")
    errors = f" The server answered {report['errors']} with an error." if report["errors"] else ""
    output.say(f"Verdict: {report['verdict']}. {report['same']} of {answers} matched.{errors}")
    if meaning := _MEANING[report["verdict"]]:
        output.say(meaning)
    if report["random_fields"]:
        output.say(f"Random: {', '.join(report['random_fields'][:_SHOWN])}")
    output.say()
    headings = ["Server", "Requests/s", "Median ms", "p99 ms"]
    output.table(headings, [list(speed.values()) for speed in report["latency"]])
    if report["differences"]:
        output.say()
        rows = [list(difference.values()) for difference in report["differences"]]
        output.table(["Request", "Path", "Expected", "Found"], rows)
