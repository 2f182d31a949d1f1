"""Reads a transform's files in order, and groups their pieces into parcels for the workers."""

import gzip
import hashlib
import io
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import IO, Any

from ....configs.transform import Transform
from ....handlers.errors import reason
from ....sources import SourceError, places
from . import columns, records
from .files import InputFile
from .records import BadRecord
from .scoring import Piece

# Small files are fetched ahead, since each costs a round trip.
_SMALL, _AHEAD = 1 << 20, 16
_PIECES_PER_PARCEL = 256


def parcels(files: Sequence[InputFile], job: Transform, size: int) -> Iterator[list[Piece]]:
    parcel, filled = [], 0
    for piece in _pieces(files, job, size):
        parcel.append(piece)
        filled += len(piece.data)
        if 2 * filled >= size or len(parcel) == _PIECES_PER_PARCEL:
            yield parcel
            parcel, filled = [], 0
    if parcel:
        yield parcel


def _pieces(files: Sequence[InputFile], job: Transform, size: int) -> Iterator[Piece]:
    size = job.max_payload if job.groups_records else min(size, job.max_payload)
    with ThreadPoolExecutor(_AHEAD) as pool:
        fetches = (pool.submit(_fetched, each) for each in files)
        ahead = deque(islice(fetches, _AHEAD))
        for number in range(len(files)):
            fetch, held = ahead.popleft(), None
            ahead.extend(islice(fetches, 1))
            failure = None
            try:
                with closing(fetch.result() or _opened(files[number])) as stored:
                    is_packed = job.compression_type == "Gzip"
                    file: Any = gzip.GzipFile(fileobj=stored) if is_packed else stored
                    at, head = 0, records.filled(file, b"", columns.HEAD_BYTES)
                    layout = columns.Layout.of(head, job)
                    header, is_csv = b"", records.are_csv_lines(job)
                    for data in records.pieces(file, job.split_type, size, job.max_payload, head):
                        if held:
                            yield held
                        read = stored.tell() - at if is_packed else len(data)
                        held = Piece(number, data, not held, input_size=read, layout=layout)
                        held.header, at = header, at + read
                        if is_csv and not header and data.strip():
                            header = records.first_line(data)
            except BadRecord as error:
                failure = str(error), 1, 1
            except Exception as error:  # Fail only this file.
                failure = f"It cannot be read: {reason(error)}", 0, 0
            if held and failure:
                yield held
            last = Piece(number, failure=failure) if failure or not held else held
            last.is_last = True
            yield last


def _fetched(file: InputFile) -> IO[bytes] | None:
    if file.size > _SMALL:
        return None
    with closing(_opened(file)) as opened:
        return io.BytesIO(opened.read())


def _opened(file: InputFile) -> Any:
    """Open the file so that reading fails if its content no longer matches its fingerprint."""
    place, key = places.of_file(file.address)
    opened = place.open(key, file.fingerprint)
    return _Verified(opened, file.fingerprint) if place.is_local else opened


class _Verified:
    def __init__(self, file: IO[bytes], fingerprint: str) -> None:
        self._file, self._fingerprint, self._hash = file, fingerprint, hashlib.sha256()
        self.tell, self.close = file.tell, file.close

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self._hash.update(data)
        is_at_end = size < 0 or len(data) < size
        if is_at_end and self._hash.hexdigest() != self._fingerprint:
            raise SourceError("It changed while the job ran.")
        return data
