"""Sends the records of a piece through the models, and makes that piece of the output."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ....configs.transform import Transform
from ....handlers import Request, RequestError, Response
from ...replica.model import RunningModel
from ...requests.pending import PendingRequest
from ...requests.streams import read_whole
from . import records
from .columns import Layout
from .processing import Processing
from .records import BadRecord, Record

# Enough requests in flight for the next batch to be ready, or for a quick worker never to wait.
_IN_FLIGHT_BATCHED, _IN_FLIGHT = 128, 32
_MAX_REPLY_MB = 1024
_CRASHED, _HUNG = 502, 504
# Stop the job once the model has lost this many workers in a row, on this many files. After that
# many losses, each restart waits for many seconds.
_MAX_LOSSES, _MAX_FILES_WITH_LOSSES = 8, 2


@dataclass(slots=True)
class Piece:
    """Input on its way to a worker, and output on its way back."""

    file: int
    data: bytes = b""
    is_first: bool = False
    is_last: bool = False
    lines: int = 0  # the number of lines, or of records in a binary format
    records: int = 0
    input_size: int = 0
    layout: Layout = Layout()
    header: bytes = b""  # a CSV file's first line, if that is not in `data`
    # The message, and the first and last line in the piece.
    failure: tuple[str, int, int] | None = None
    stops_job: bool = False


class _Unwanted(Exception):
    """A request can no longer change the outcome: its file has failed, or the job stops."""


class Scorer:
    def __init__(self, models: Sequence[RunningModel], job: Transform) -> None:
        self._models, self._job, self._processing = models, job, Processing(job)
        is_batched = any(w.batched for model in models for w in model.pool.ready.values())
        self._repeats_header = bool(models[0].description.get("readsCsvHeader"))
        self._in_flight = _IN_FLIGHT_BATCHED if is_batched else _IN_FLIGHT
        self._failed_in: dict[int, int] = {}  # by file, the number of the parcel where it failed
        self._one_at_a_time = asyncio.Lock()
        self._restarts_at_answer = 0
        self._unanswered_files: set[int] = set()  # files that lost a worker since the last answer
        self._last_loss = ""
        self._should_stop = False

    async def score(self, pieces: Sequence[Piece], parcel: int = 0) -> None:
        """Replace each piece's input with its output.

        `parcel` is the parcel's number in the job. It is needed because a lost worker's parcel
        arrives out of order.
        """
        outputs: list[list[bytes]] = [[] for _ in pieces]
        requests = self._requests(pieces, outputs, parcel)

        async def keep_sending() -> None:
            for piece, output, place, group in requests:
                try:
                    output[place] = await self._output(piece, group)
                except BadRecord as error:
                    _fail(piece, error)
                except _Unwanted:
                    piece.stops_job = self._should_stop

        await asyncio.gather(*[keep_sending() for _ in range(self._in_flight)])
        for piece, output in zip(pieces, outputs, strict=True):
            if piece.stops_job and not piece.failure:
                piece.failure = self._last_loss, 0, 0
            piece.data = b"" if piece.failure else b"".join(output)
            if piece.failure:
                self._failed_in.setdefault(piece.file, parcel)

    def _requests(
        self, pieces: Sequence[Piece], outputs: list[list[bytes]], parcel: int
    ) -> Iterator[tuple[Piece, list[bytes], int, list[Record]]]:
        for piece, output in zip(pieces, outputs, strict=True):
            if piece.file in self._failed_in and self._failed_in[piece.file] <= parcel:
                piece.failure = "An earlier part of it failed.", 0, 0
                continue
            for place, group in enumerate(self._groups(piece)):
                if piece.failure or piece.stops_job:
                    break
                output.append(b"")
                yield piece, output, place, group

    def _groups(self, piece: Piece) -> list[list[Record]]:
        job = self._job
        found, piece.lines = records.split(piece.data, job.split_type)
        piece.records = len(found)
        is_csv = records.are_csv_lines(job)
        quoted = (each for each in found if b'"' in each.payload) if is_csv else ()
        if cut := next(
            (each for each in quoted if piece.layout.ends_in_quotes(each.payload)), None
        ):
            if piece.is_first and piece.is_last and job.groups_records and not job.reads_records:
                # The file is sent whole, so no field is split.
                return [[Record(1, piece.data, piece.data)]]
            message = (
                "A quoted field has a line break, where the file would be cut. Use JSON Lines."
            )
            _fail(piece, BadRecord(message, cut.number))
        if is_csv and self._repeats_header and found and not piece.header:
            piece.header, piece.records = found.pop(0).payload, piece.records - 1
        return [found] if job.groups_records and found else [[each] for each in found]

    @property
    def _losses(self) -> int:
        """How many workers have crashed or hung since the last answer."""
        return sum(model.pool.restarts for model in self._models) - self._restarts_at_answer

    async def _output(self, piece: Piece, group: list[Record]) -> bytes:
        reply = await self._reply(piece, group[0].number, group, is_alone=False)
        if reply.status >= 300:
            # A crash or a failed batch takes other requests with it, so each is tried again alone.
            send = partial(self._reply, piece, group[0].number, is_alone=True)
            async with self._one_at_a_time:
                for tries in range(self._job.max_retries):
                    if reply.status < 500 or (tries and self._losses > self._job.max_retries):
                        break
                    reply = await send(group)
                if reply.status >= 300:
                    raise await _culprit(group, reply, send)
        return self._processing.output(group, piece.layout, reply)

    async def _reply(
        self, piece: Piece, line: int, group: list[Record], is_alone: bool
    ) -> Response:
        """Send the records through the models.

        `line` is the earliest line that this request could blame. The request is skipped if an
        earlier line has already failed.
        """

        async def wait_for_turn() -> None:
            if not is_alone and self._one_at_a_time.locked():
                async with self._one_at_a_time:
                    pass
            if self._should_stop or (piece.failure and piece.failure[1] < line):
                raise _Unwanted

        body = self._processing.body(group, piece.layout)
        if self._repeats_header and piece.header:
            header = Record(1, piece.header, piece.header)
            body = self._processing.body([header], piece.layout).rstrip(b"\n") + b"\n" + body
        reply = Response(body, self._job.content_type)
        for model in self._models:
            accept = self._processing.accept if model is self._models[-1] else None
            named = {"content-type": reply.content_type, "accept": accept}
            headers = {name: value for name, value in named.items() if value}
            reply = await _call(model, reply.body, headers, wait_for_turn)
            if reply.status >= 300:
                break
        if reply.status >= 500 and (reply.status in (_CRASHED, _HUNG) or self._cannot_reload):
            self._unanswered_files.add(piece.file)
            self._last_loss = _error_summary(reply)
            self._should_stop |= self._cannot_reload or (
                self._losses >= _MAX_LOSSES
                and len(self._unanswered_files) >= _MAX_FILES_WITH_LOSSES
            )
        else:
            self._restarts_at_answer += self._losses
            self._unanswered_files.clear()
        return reply

    @property
    def _cannot_reload(self) -> bool:
        return any(model.lasting_fault for model in self._models)


async def _culprit(
    group: list[Record], reply: Response, send: Callable[[list[Record]], Awaitable[Response]]
) -> BadRecord:
    """Bisect a failed request to find the shortest prefix that fails, and blame its last record.

    Every attempt keeps the first record, which a script may read as a header. A request that timed
    out is not bisected.
    """
    passed, failed, last = 0, len(group), reply  # lengths of the prefixes known to pass and to fail
    while failed - passed > 1 and reply.status != _HUNG:
        # After a crash, get one successful answer, which resets the backoff between restarts.
        if last.status == _CRASHED and (alone := await send(group[:1])).status == _CRASHED:
            return BadRecord(_error_summary(alone), group[0].number)
        middle = (passed + failed + 1) // 2
        if (last := await send(group[:middle])).status < 300:
            passed = middle
        elif middle == 1 and _error_summary(last) != _error_summary(reply):
            # A header may fail alone because it has no rows. Try it with another row to find out.
            passed = int(len(group) > 2 and (await send([group[0], group[2]])).status < 300)
            break
        else:
            failed, reply = middle, last
    # If the suspect passes when sent with only the first record, the request's size may be at
    # fault.
    if failed - passed == 1 < passed and (await send([group[0], group[passed]])).status < 300:
        passed = 0
    first = passed if failed - passed == 1 else 0
    return BadRecord(_error_summary(reply), group[first].number, group[failed - 1].number)


async def _call(
    model: RunningModel,
    body: bytes,
    headers: dict[str, str],
    wait_for_turn: Callable[[], Awaitable[None]],
) -> Response:
    """Call the model. Retry a request that was refused or timed out before it began."""
    while True:
        await wait_for_turn()
        pending = PendingRequest(Request(body, headers))
        try:
            reply = await pending.response(model.queue.submit)
            return await read_whole(reply, _MAX_REPLY_MB)
        except RequestError as error:
            if pending.begun or error.status not in (503, 504) or model.lasting_fault:
                return Response.of_error(error, "")
        finally:
            pending.abandon()
        await asyncio.sleep(0.5)


def _fail(piece: Piece, error: BadRecord) -> None:
    if not piece.failure or error.first < piece.failure[1]:
        piece.failure = str(error), error.first, error.last


def _error_summary(reply: Response) -> str:
    message = reply.body[:1000].decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        message = str(json.loads(reply.body)["message"])[:1000]
    return f"The model answered {reply.status}: {' '.join(message.split())}"
