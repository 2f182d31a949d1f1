"""The calls of CloudWatch Logs that SageMaker's SDKs poll, answered from the real logs."""

import asyncio
import heapq
import json
import re
import typing
import zlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, repeat
from typing import Any

from ....configs.keys import API_KEY_VARIABLE
from ....configs.sagemaker import Described
from ....configs.sagemaker.fields import Fields
from ....handlers.errors import Forbidden
from ...cluster import replica_logs
from ...requests import hosting_body
from ...requests.hosting_call import AwsError, Call
from ...requests.log_sources import JOBS_GROUP, LOGS, JobSource
from ...telemetry import log_events
from ...telemetry.log_events import Event, Page, Query

_MAX_FILTERED_STREAMS = 200
_MAX_FILTERED_EVENTS = 1000  # Keep pages small, since they are built on the ingress's event loop.
_CURSOR = re.compile(r"([fb])/(\d{1,18})", re.ASCII)
_POSITION = re.compile(r"(\d{1,10})-(\d{1,18})", re.ASCII)


class Control(typing.Protocol):
    async def hosting(self, call: Call) -> Any: ...


@dataclass(frozen=True)
class _Stream:
    name: str
    node_id: str
    file: str | None
    started_ms: int
    has_ended: bool = False

    @property
    def id(self) -> int:
        """A stable id. Unlike the name, it stays the same if an update renames the variant."""
        return zlib.crc32((self.file or self.name).encode())


class Logs:
    def __init__(self, control: Control) -> None:
        self._control, self._readers = control, replica_logs.Readers()

    async def answer(self, call: Call) -> bytes:
        if not (operation := OPERATIONS.by_name.get(call.operation)):
            raise hosting_body.unknown(call, OPERATIONS.by_name)
        call.rights.require("read")
        if call.rights.is_anonymous:  # Logs may hold other callers' data.
            raise Forbidden(f"Logs need a key. Set {API_KEY_VARIABLE} before Ray starts.")
        request = await asyncio.to_thread(hosting_body.request_of, call, OPERATIONS.fields)
        return json.dumps(await operation(self, call, request)).encode()

    async def describe_streams(self, call: Call, request: Described) -> Described:
        if request.get("orderBy") == "LastEventTime":
            return await self._describe_by_last_event(call, request)
        streams = await self._streams(call, request, request.get("logStreamNamePrefix", ""))
        return _listing([(each.name, _summary(each)) for each in streams], request)

    async def get_events(self, call: Call, request: Described) -> Described:
        name = request["logStreamName"]
        found = [each for each in await self._streams(call, request, name) if each.name == name]
        if not found:
            raise AwsError("The specified log stream does not exist.", "ResourceNotFoundException")
        query = _query(request, request.get("endTime"))
        if token := request.get("nextToken"):
            if not (cursor := _CURSOR.fullmatch(token)):
                raise _bad_token()
            query = replace(query, start=int(cursor[2]), is_backward=cursor[1] == "b")
        elif not request.get("startFromHead"):
            query = replace(query, is_backward=True)
        page = await self._read(found[0], query)
        return {
            "events": list(map(_shown, page.events)),
            "nextForwardToken": f"f/{page.end}",
            "nextBackwardToken": f"b/{page.start}",
        }

    async def filter_events(self, call: Call, request: Described) -> Described:
        """Answer FilterLogEvents.

        Every page that has events gets a token, since the SDKs print only such pages. They stop at
        the first page without a token.
        """
        if request.get("startFromHead") is False:
            raise _invalid("rehost gives the oldest events first. Remove startFromHead.")
        names, prefix = request.get("logStreamNames"), request.get("logStreamNamePrefix", "")
        if names and prefix:
            raise _invalid("Give logStreamNames or a logStreamNamePrefix, not both.")
        found = await self._streams(call, request, prefix)
        streams = [each for each in found if each.file and (not names or each.name in names)]
        if len(streams) > _MAX_FILTERED_STREAMS:
            raise _invalid(
                f"rehost reads {_MAX_FILTERED_STREAMS} streams at once. Give a logStreamNamePrefix."
            )
        starts = _positions(request.get("nextToken"))
        # This endTime is inclusive, unlike that of GetLogEvents.
        query = _query(request, request["endTime"] + 1 if "endTime" in request else None)
        query = replace(query, limit=min(query.limit, _MAX_FILTERED_EVENTS))
        pages = await asyncio.gather(
            *[self._read(each, replace(query, start=starts.get(each.id))) for each in streams]
        )
        own = [
            zip(page.events, repeat(each), repeat(page))
            for each, page in zip(streams, pages, strict=True)
        ]
        events, merged = [], heapq.merge(*own, key=lambda each: each[0].time_ms)
        for event, stream, page in islice(merged, query.limit):
            starts[stream.id] = event.end
            marks = {"logStreamName": stream.name, "eventId": f"{stream.id:010}{event.end:018}"}
            events.append(_shown(event) | marks)
            if page.has_more and event is page.events[-1]:
                break  # That stream's next line may be older than the other streams'.
        token = ".".join(f"{each.id}-{starts[each.id]}" for each in streams if each.id in starts)
        return {"events": events} | ({"nextToken": token} if events else {})

    async def _describe_by_last_event(self, call: Call, request: Described) -> Described:
        if "logStreamNamePrefix" in request:
            raise _invalid("Cannot order by LastEventTime with a logStreamNamePrefix.")
        streams, query = await self._streams(call, request, ""), Query(is_backward=True, limit=1)
        pages = await asyncio.gather(*[self._read(each, query) for each in streams])
        found = []
        for stream, page in zip(streams, pages, strict=True):
            last = page.events[0].time_ms if page.events else stream.started_ms
            times = {"lastEventTimestamp": last} if page.events else {}
            found.append((f"{last:015}/{stream.name}", _summary(stream) | times))
        return _listing(found, request)

    async def _streams(self, call: Call, request: Described, prefix: str) -> list[_Stream]:
        if ("logGroupName" in request) == ("logGroupIdentifier" in request):
            raise _invalid("Give either a logGroupName or a logGroupIdentifier.")
        group = request.get("logGroupName") or request["logGroupIdentifier"]
        group = group.rpartition(":log-group:")[2]  # An identifier may be an ARN.
        replicas = {} if group == JOBS_GROUP else await asyncio.to_thread(replica_logs.of_models)
        asked = json.dumps({"group": group, "prefix": prefix, "started": list(replicas)})
        found = []
        for each in await self._control.hosting(replace(call, body=asked.encode())):
            if isinstance(each, JobSource):
                found.append(
                    _Stream(each.stream, replica_logs.HEAD_NODE, each.file, each.started_ms)
                )
                continue
            found += [
                _Stream(f"{each.variant}/{e.id}", e.node_id, e.log_file, e.started_ms, e.has_ended)
                for e in replicas.get(each.model, [])
            ]
        return [each for each in found if each.name.startswith(prefix)]

    async def _read(self, stream: _Stream, query: Query) -> Page:
        """Read a page. A log that is unreachable or does not exist yet gives an empty page."""
        read = partial(
            log_events.read, query=query, started_ms=stream.started_ms, has_ended=stream.has_ended
        )
        page = stream.file and await self._readers.apply(stream.node_id, stream.file, read)
        return page or Page([], query.start or 0, query.start or 0)


def _query(request: Described, before_ms: int | None) -> Query:
    limit = request.get("limit", Query.limit)
    return Query(since_ms=request.get("startTime") or None, before_ms=before_ms, limit=limit)


def _shown(event: Event) -> Described:
    return {"timestamp": event.time_ms, "message": event.text, "ingestionTime": event.time_ms}


def _summary(stream: _Stream) -> Described:
    return {"logStreamName": stream.name, "creationTime": stream.started_ms}


def _listing(streams: list[tuple[str, Described]], request: Described) -> Described:
    """Return one page of (sort key, summary) pairs. The token is the last sort key returned."""
    is_descending, limit = request.get("descending", False), request.get("limit", 50)
    streams.sort(key=lambda each: each[0], reverse=is_descending)
    if last := request.get("nextToken"):
        streams = [e for e in streams if (e[0] < last if is_descending else e[0] > last)]
    token = {"nextToken": streams[limit - 1][0]} if len(streams) > limit else {}
    return {"logStreams": [summary for _, summary in streams[:limit]]} | token


def _positions(token: str | None) -> dict[int, int]:
    """Parse a token into each stream's offset, by stream id."""
    positions = {}
    for text in token.split(".", _MAX_FILTERED_STREAMS) if token else ():
        if not (found := _POSITION.fullmatch(text)):
            raise _bad_token()
        positions[int(found[1])] = int(found[2])
    return positions


def _invalid(message: str) -> AwsError:
    return AwsError(message, "InvalidParameterException")


def _bad_token() -> AwsError:
    return _invalid("The specified nextToken is invalid. Give that of an earlier reply.")


@dataclass(frozen=True)
class _Operations:
    service: str
    fields: Fields
    by_name: Mapping[str, Callable[[Logs, Call, Described], Awaitable[Described]]]


_GROUP, _PAGE = "logGroupName logGroupIdentifier", "nextToken limit"
OPERATIONS = _Operations(
    LOGS,
    Fields(
        {
            "DescribeLogStreams": f"{_GROUP} {_PAGE} logStreamNamePrefix orderBy descending",
            "GetLogEvents": f"{_GROUP} {_PAGE} logStreamName startTime endTime startFromHead",
            "FilterLogEvents": f"""{_GROUP} {_PAGE} logStreamNames logStreamNamePrefix startTime
                endTime startFromHead""",
        },
        echoed="interleaved",  # CloudWatch ignores it too.
        refused={
            "filterPattern": "Remove it, and filter the events yourself.",
            "unmask": "A secret is hidden before it is logged.",
        },
    ),
    {
        "DescribeLogStreams": Logs.describe_streams,
        "GetLogEvents": Logs.get_events,
        "FilterLogEvents": Logs.filter_events,
    },
)
