"""Puts scored pieces together in order. A file's output is written only once it is whole."""

import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO

from ....configs.transform import Transform
from ....sources import SourceError, cache
from .files import InputFile
from .outputs import Outputs
from .scoring import Piece

_AT_ONCE = 8
_IN_MEMORY = 1 << 20


@dataclass
class ScoringResult:
    # The number of records in each file that was written.
    records: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # by file
    is_stopped: bool = False  # whether the job stopped early because the model kept crashing


class Writer:
    def __init__(
        self,
        files: Sequence[InputFile],
        job: Transform,
        output: Outputs,
        on_progress: Callable[[int], None],
    ) -> None:
        """`on_progress` gets the bytes of input that were just dealt with."""
        self._files, self._job, self._output, self._on_progress = files, job, output, on_progress
        self.result = ScoringResult()
        self._has_begun = False
        self._lines = self._records = self._size = 0
        self._spool = _new_spool()
        self._pool = ThreadPoolExecutor(_AT_ONCE)
        self._writes: deque[tuple[str, int, Future[None]]] = deque()

    def add(self, parcel: Sequence[Piece]) -> None:
        if not self._has_begun:
            # Delete old outputs only now, so that they survive if the model fails to load.
            self._output.discard(self._files)
            self._has_begun = True
        for piece in parcel:
            if not self.result.is_stopped:
                self._add_piece(piece)

    def _add_piece(self, piece: Piece) -> None:
        file, failures = self._files[piece.file], self.result.failures
        if piece.failure:
            failures.setdefault(file.name, self._located(*piece.failure))
        if piece.stops_job:
            self.result.is_stopped = True
            return
        if file.name not in failures:
            self._spool.write(piece.data)
        self._on_progress(file.size - self._size if piece.is_last else piece.input_size)
        self._lines += piece.lines
        self._records += piece.records
        self._size += piece.input_size
        if piece.is_last:
            self._end(file)

    def close(self) -> None:
        # Even if one write raises, no other may go on once the output's lock has been released.
        with self._spool, self._pool:
            while self._writes:
                self._settle()

    def _end(self, file: InputFile) -> None:
        spool, self._spool = self._spool, _new_spool()
        if file.name in self.result.failures:
            spool.close()
        else:
            self._writes.append(
                (file.name, self._records, self._pool.submit(self._write, file, spool))
            )
        self._lines = self._records = self._size = 0
        if len(self._writes) > _AT_ONCE:
            self._settle()

    def _write(self, file: InputFile, spool: IO[bytes]) -> None:
        with spool:
            spool.seek(0)
            self._output.write(file, spool, self._job.accept)

    def _settle(self) -> None:
        name, records, writing = self._writes.popleft()
        try:
            writing.result()
        except SourceError as error:
            self.result.failures[name] = f": {error}"
        else:
            self.result.records[name] = records

    def _located(self, message: str, first: int, last: int) -> str:
        """Format a failure with its line or record numbers, to be printed after the file's name."""
        if self._job.split_type == "None" or not first:
            return f": {message}"
        unit = "line" if self._job.split_type == "Line" else "record"
        first, last = self._lines + first, self._lines + last
        return (
            f", {unit} {first}: {message}"
            if first == last
            else f", {unit}s {first} to {last}: {message}"
        )


def _new_spool() -> IO[bytes]:
    # Do not use /tmp, which may be held in memory.
    return tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(cache.folder("spool")))
