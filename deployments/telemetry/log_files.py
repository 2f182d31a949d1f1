"""Reads the file in which Ray keeps a process's standard error, from its last lines onwards."""

import json
import os
import re
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

BLOCK = 2**18
RAYS_MARKS = (b":job_id:", b":actor_name:")
_SEARCHED = 2**27  # how many bytes back a search goes
_ENTRY = re.compile(rb"(?m)^.*\n(?: .*\n)*")  # An entry's further lines are indented.
_ERROR = re.compile(rb'ERROR |CRITICAL |WARNING [^]]*] \{"event": "(?:failed|thinned)"')


@dataclass(frozen=True)
class Filter:
    id: str | None  # a request id, or the caller's inference id
    only_errors: bool

    def matches(self, entry: bytes) -> bool:
        if self.only_errors and not _ERROR.match(entry):
            return False
        return not self.id or bool(self._id.search(entry))

    @cached_property
    def _id(self) -> re.Pattern[bytes]:
        forms = {self.id or "", json.dumps(self.id)[1:-1]}
        either = b"|".join(re.escape(each.encode(errors="replace")) for each in forms)
        return re.compile(rb"(?<![\w-])(?:%s)(?![\w-])" % either)


@dataclass(frozen=True)
class Excerpt:
    lines: list[str]
    end: int  # the offset at which the next reading starts
    has_more: bool = False


def read(path: Path, start: int | None, last: int, has_ended: bool) -> Excerpt:
    """At most one block, from the offset `start` or else from the `last` lines.

    A line without its newline is left for the next reading, unless its process has ended.
    """
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        if start is None:
            start = start_of_last(file, size, last)
        elif start > size:  # Ray has rotated the file.
            start = 0
        file.seek(start)
        data = file.read(BLOCK)
    has_more = start + len(data) < size
    whole = data.rfind(b"\n") + 1
    is_one_long_line = has_more and not whole
    if not is_one_long_line and (has_more or not has_ended):
        data = data[:whole]
    lines = data.removesuffix(b"\n").split(b"\n") if data else []
    texts = [line.decode(errors="replace") for line in lines if not line.startswith(RAYS_MARKS)]
    return Excerpt(texts, start + len(data), has_more)


def search(path: Path, start: int | None, last: int, wanted: Filter) -> Excerpt:
    """The `last` entries that match, from the offset `start` or else from the whole log."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        begin = file.seek(max(start if start and start <= size else 0, size - _SEARCHED))
        data = file.read(size - begin)
    entries = (each[0] for each in _ENTRY.finditer(data))
    found = deque(filter(wanted.matches, entries), maxlen=last if start is None else None)
    lines = b"".join(found).decode(errors="replace").split("\n")[:-1]
    return Excerpt(lines, begin + data.rfind(b"\n") + 1)


def start_of_last(file: BinaryIO, size: int, lines: int) -> int:
    end = size - 1  # The file's final newline starts no line.
    while end > 0:
        start = file.seek(max(end - BLOCK, 0))
        before, *after = file.read(end - start).rsplit(b"\n", lines)
        if len(after) == lines:
            return start + len(before) + 1
        end, lines = start, lines - len(after)
    return 0
