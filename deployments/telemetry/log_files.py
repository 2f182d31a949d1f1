"""Reads the file in which Ray keeps a process's standard error, from its last lines onwards."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

BLOCK = 2**18
RAYS_MARKS = (b":job_id:", b":actor_name:")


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


def start_of_last(file: BinaryIO, size: int, lines: int) -> int:
    end = size - 1  # The file's final newline starts no line.
    while end > 0:
        start = file.seek(max(end - BLOCK, 0))
        before, *after = file.read(end - start).rsplit(b"\n", lines)
        if len(after) == lines:
            return start + len(before) + 1
        end, lines = start, lines - len(after)
    return 0
