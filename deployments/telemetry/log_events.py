"""Reads a log's file as CloudWatch's events: lines with a time, in either direction.

A line without a time of its own has that of the last line before it that has one. So the time of a
line does not depend on where a reading starts, and a span of time is a span of bytes.
"""

import os
import re
from bisect import bisect_left
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from .log_files import BLOCK, RAYS_MARKS, start_of_last

# rehost's lines and Serve's begin with a level and the node's local time.
_TIME = re.compile(rb"\n[A-Z]{4,8} (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}) ")
_TIME_BYTES = 40


@dataclass(frozen=True)
class Query:
    start: int | None = None  # an offset; by default the first line, or the last if `is_backward`
    is_backward: bool = False
    since_ms: int | None = None
    before_ms: int | None = None
    limit: int = 10_000


@dataclass(frozen=True)
class Event:
    end: int  # the offset after its line
    time_ms: int
    text: str


@dataclass(frozen=True)
class Page:
    events: list[Event]
    start: int
    end: int
    has_more: bool = False  # whether there are more lines after `end`


def read(path: Path, query: Query, started_ms: int, has_ended: bool) -> Page:
    """Read a page of up to about one block.

    It is empty only if no events are left in that direction. A line without its newline is left for
    a later read, unless its process has ended.
    """
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)

        def offset_of(time_ms: int) -> int:
            return bisect_left(range(size), time_ms, key=lambda at: _time_at(file, at, started_ms))

        if not has_ended and size and _bytes(file, size - 1, size) != b"\n":
            size = start_of_last(file, size, 1)
        first = 0 if query.since_ms is None else offset_of(query.since_ms)
        last = size if query.before_ms is None else offset_of(query.before_ms)
        # An offset beyond the end means that Ray has rotated the file.
        at = query.start if query.start is not None and query.start <= size else None
        if not query.is_backward:
            return _page(file, max(at or 0, first), last, query.limit, started_ms)
        start = end = last if at is None else min(at, last)
        while start > first:
            until, start = start, max(start_of_last(file, start, query.limit), first)
            if until - start > BLOCK:  # Limit the page to one block, starting at a line.
                cut = _bytes(file, until - BLOCK, until - 1).find(b"\n")
                start = until - BLOCK + cut + 1 if cut >= 0 else start_of_last(file, until, 1)
            if events := _page(file, start, until, query.limit, started_ms, until - start).events:
                return Page(events, start, end)
        return Page([], start, end)


def _page(
    file: BinaryIO, start: int, end: int, limit: int, started_ms: int, most_bytes: int = BLOCK
) -> Page:
    events: list[Event] = []
    time_ms, at = _time_at(file, start, started_ms), file.seek(start)
    while at < end and len(events) < limit and not (events and at - start >= most_bytes):
        if not (line := file.readline(end - at)):
            break
        at += len(line)
        time_ms = _parsed(_TIME.match(b"\n" + line[:_TIME_BYTES])) or time_ms
        if line.strip() and not line.startswith(RAYS_MARKS):
            events.append(Event(at, time_ms, line.rstrip(b"\n").decode(errors="replace")))
    return Page(events, start, at, at < end)


def _time_at(file: BinaryIO, offset: int, started_ms: int) -> int:
    """Return the timestamp of the line that contains the byte at `offset`."""
    end, width = offset, 2**11
    while end >= 0:
        start = max(end - width, 0)
        before = _bytes(file, start - 1, start) if start else b"\n"
        # In `data`, the newline before the byte at `start + n` is at `n`.
        data = before + _bytes(file, start, end + _TIME_BYTES)
        found = [each for each in _TIME.finditer(data) if start + each.start() <= end]
        if time_ms := next(filter(None, map(_parsed, reversed(found))), None):
            return time_ms
        end, width = start - 1, BLOCK
    return started_ms


def _parsed(found: re.Match[bytes] | None) -> int | None:
    try:
        return found and round(datetime.fromisoformat(found[1].decode()).timestamp() * 1000)
    except (ValueError, OverflowError):
        return None


def _bytes(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)
