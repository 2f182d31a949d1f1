"""Splits a file into pieces at record boundaries, and a piece into records."""

import codecs
import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from ....configs.transform import Transform
from ....handlers.codecs import media

_RECORDIO_MAGIC = 0xCED7230A
_BLOCK = 1 << 20


class BadRecord(Exception):
    def __init__(self, message: str, first: int = 1, last: int | None = None) -> None:
        """`first` and `last` number the lines or records within a piece, from 1."""
        super().__init__(message)
        self.first, self.last = first, last or first


@dataclass(slots=True)
class Record:
    number: int
    payload: bytes  # the bytes to send if the record goes alone
    framed: bytes  # the bytes to send among other records, with its newline or header


def pieces(
    file: IO[bytes], split_type: str, size: int, limit: int, head: bytes = b""
) -> Iterator[bytes]:
    """Yield pieces of as many whole records as fit in `size`, or of one record up to `limit`.

    `head` is what has been read of the file already.
    """
    data, start = filled(file, head, limit + _BLOCK), 0
    if split_type == "None":
        if len(data) > limit:
            raise BadRecord(
                "The file is larger than --max-payload-mb. Raise it, or set --split-type."
            )
        yield data
        return
    # A CR alone ends a line only in a file with no LF, such as an old Mac spreadsheet's.
    has_cr_lines = split_type == "Line" and b"\n" not in data
    if split_type == "Line":
        _require_lines(data, has_cr_lines)
        data = data.removeprefix(codecs.BOM_UTF8)
    while True:
        if not start or len(data) - start <= limit:
            data, start = filled(file, data[start:], limit + _BLOCK), 0
            data = data.replace(b"\r", b"\n") if has_cr_lines else data
        if start == len(data):
            return
        end = _end(data, start, split_type, size, limit)
        yield data[start:end]
        start = end


def split(piece: bytes, split_type: str) -> tuple[list[Record], int]:
    """The records, and how many lines or records the piece has. A blank line is no record."""
    if split_type == "None":
        return [Record(1, piece, piece)] if piece else [], 1
    if split_type == "Line":
        lines = [line.rstrip(b"\r") for line in piece.removesuffix(b"\n").split(b"\n")]
        found = [Record(n, line, line + b"\n") for n, line in enumerate(lines, 1) if line.strip()]
        return found, len(lines)
    found, start = [], 0
    while start < len(piece):
        begins, ends, after = _frame(piece, start, split_type)
        found.append(Record(len(found) + 1, piece[begins:ends], piece[start:after]))
        start = after
    return found, len(found)


def are_csv_lines(job: Transform) -> bool:
    return job.split_type == "Line" and media.essence(job.content_type) == media.CSV


def first_line(piece: bytes) -> bytes:
    """The payload of the first record that `split` finds in a piece that is not blank."""
    return next(line for line in io.BytesIO(piece) if line.strip()).rstrip(b"\r\n")


def filled(file: IO[bytes], data: bytes, size: int) -> bytes:
    blocks, have = [data], len(data)
    while have < size and (block := file.read(min(size - have, 8 * _BLOCK))):
        blocks.append(block)
        have += len(block)
    return b"".join(blocks)


def _require_lines(data: bytes, has_cr_lines: bool) -> None:
    if b"\0" in data[:4096]:
        raise BadRecord(
            "The file is not UTF-8 text, so it cannot be cut at its lines. If it is UTF-16, save "
            "it as UTF-8. If it is compressed, add --compression-type Gzip."
        )
    if has_cr_lines and data.count(b"\r") == 1 and not data.endswith(b"\r"):
        raise BadRecord("Its one CR may end a line or be part of one. End each line with LF.")


def _end(data: bytes, start: int, split_type: str, size: int, limit: int) -> int:
    """Return where the piece at `start` ends.

    `data` must extend past `limit`, or to the file's end.
    """
    if split_type == "Line":
        if len(data) - start <= size:
            return len(data)
        end = data.rfind(b"\n", start, start + size) + 1 or data.find(b"\n", start) + 1 or len(data)
    else:
        end = _frame(data, start, split_type)[2]
        # A bad record raises when it starts a piece, with the right number.
        with suppress(BadRecord):
            while end < len(data) and (after := _frame(data, end, split_type)[2]) <= min(
                start + size, len(data)
            ):
                end = after
    if end - start > limit:
        raise BadRecord("The record is larger than --max-payload-mb. Raise it.")
    if end > len(data):
        raise BadRecord("The file ends in the middle of this record.")
    return end


def _frame(data: bytes, start: int, split_type: str) -> tuple[int, int, int]:
    """Where a record's payload begins and ends, and where the next record starts."""
    if len(data) - start < 8:
        raise BadRecord("The file ends in the middle of this record.")
    if split_type == "TFRecord":
        (length,) = struct.unpack_from("<Q", data, start)
        return start + 12, start + 12 + length, start + 16 + length
    magic, length = struct.unpack_from("<II", data, start)
    if magic != _RECORDIO_MAGIC or length >> 29:
        raise BadRecord(
            "This is no RecordIO record, or one in several parts, which is unsupported."
        )
    return start + 8, start + 8 + length, start + 8 + length + -length % 4
