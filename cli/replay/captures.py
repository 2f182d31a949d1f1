"""Reads recorded requests: SageMaker Data Capture, or the simple form of docs/migrating.md."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import sources
from ...configs import Address
from ...handlers.codecs import media
from ...sources import layout
from ..client import Reply
from ..output import Unable

VARIANT = "x-amzn-sagemaker-target-variant"
_MAX_BYTES = 100 * 10**9
_SET_BY_CLIENT = ("host", "content-length", "transfer-encoding", "connection")
# Data Capture stores a record under VARIANT/yyyy/mm/dd/hh, and names the variant nowhere else.
_FILED_UNDER = re.compile(r"/([\w.-]+)/\d{4}/\d\d/\d\d/\d\d/[^/]+$", re.ASCII)
# An endpoint that captures a replayed request records this as its InferenceId.
_REPLAYED = "rehost-replay"


@dataclass(frozen=True)
class Recorded:
    place: str
    body: bytes
    headers: dict[str, str]
    expected: Reply | None


def read(address: str) -> Iterator[Recorded]:
    is_local = Address(address).is_local
    found = Path(address) if is_local else sources.fetch(address, {}, _MAX_BYTES)
    if not found.exists():
        raise Unable(f"{address} does not exist.")
    files = [p for p in layout.files(found) if p.suffix == ".jsonl"] if found.is_dir() else [found]
    for path in files:
        stored = f"{address.rstrip('/')}/{path.relative_to(found)}".removesuffix("/.")
        variant = _FILED_UNDER.search(str(path.absolute()) if is_local else stored)
        for number, line in enumerate(_lines(path), 1):
            if line.strip() and (recorded := _recorded(line, f"{path.name}:{number}", variant)):
                yield recorded


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except OSError as error:
        raise Unable(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError as error:
        raise Unable(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def _recorded(line: str, place: str, variant: re.Match[str] | None) -> Recorded | None:
    """Parse a line.

    Return None if it is the capture of an earlier replay, and not a real request.
    """
    if "\0" in line:
        raise Unable(f"{place} is not UTF-8 text. If it is UTF-16, save it as UTF-8.")
    try:
        if "captureData" not in (record := json.loads(line)):
            return _from_simple(record, place)
        if (record.get("eventMetadata") or {}).get("inferenceId") == _REPLAYED:
            return None
        return _from_data_capture(record, place, variant[1] if variant else None)
    except KeyError as error:
        problem = f"it has no {error}"
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        problem = str(error)
    raise Unable(
        f"{place} is not a recorded request: {problem}. Each line is a Data Capture record, or an "
        'object such as {"body": {"inputs": "hi"}, "expected": {"body": [1]}}.'
    )


def _from_data_capture(record: Mapping[str, Any], place: str, variant: str | None) -> Recorded:
    def payload(part: Mapping[str, Any]) -> bytes:
        encoded = str(part.get("encoding")).upper() == "BASE64"
        return base64.b64decode(part["data"]) if encoded else _as_bytes(part["data"])

    captured = record["captureData"]
    sent, answered = captured["endpointInput"], captured.get("endpointOutput")
    about = record.get("eventMetadata") or {}
    attributes = about.get("customAttributes") or []
    headers = {
        VARIANT: variant,
        "x-amzn-sagemaker-target-model": about.get("targetModel"),
        "x-amzn-sagemaker-inference-component": about.get("inferenceComponentName"),
        "x-amzn-sagemaker-target-container-hostname": about.get("targetContainerHostname"),
        "x-amzn-sagemaker-inference-id": _REPLAYED,
        "content-type": sent.get("observedContentType"),
        # The Accept header is not recorded. The type that came back is the nearest thing.
        "accept": answered and media.essence(answered.get("observedContentType")),
        "x-amzn-sagemaker-custom-attributes": attributes
        if isinstance(attributes, str)
        else ",".join(attributes),
    }
    expected = (
        Reply(200, answered.get("observedContentType"), payload(answered)) if answered else None
    )
    return Recorded(place, payload(sent), {k: v for k, v in headers.items() if v}, expected)


def _from_simple(record: Mapping[str, Any], place: str) -> Recorded:
    def payload(part: Mapping[str, Any]) -> bytes:
        if "body_base64" in part:
            return base64.b64decode(part["body_base64"])
        return _as_bytes(part["body"])

    given = {name.lower(): str(value) for name, value in record.get("headers", {}).items()}
    named = {"content-type": record.get("content_type"), "accept": record.get("accept")}
    headers = {"content-type": media.JSON} | given | {k: str(v) for k, v in named.items() if v}
    reply = record.get("expected")
    expected = None
    if reply is not None:
        status = int(reply.get("status", 200))
        expected = Reply(status, reply.get("content_type"), payload(reply) if status < 400 else b"")
    kept = {name: value for name, value in headers.items() if name not in _SET_BY_CLIENT}
    return Recorded(place, payload(record), kept, expected)


def _as_bytes(value: Any) -> bytes:
    return (value if isinstance(value, str) else json.dumps(value)).encode()
