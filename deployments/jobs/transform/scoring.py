"""Sends the records of a piece through the models, and makes that piece of the output."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ....configs.transform import Transform
from ....handlers import Request, RequestError, Response
from ....handlers.codecs import media
from ...replica.model import RunningModel
from ...senders import Relay, whole
from . import records
from .columns import Layout
from .processing import Processing
from .records import BadRecord, Record

# Enough for the next batch to be ready, or for a quick worker never to wait.
_IN_FLIGHT_BATCHED, _IN_FLIGHT = 128, 32
_MAX_REPLY_MB = 1024


@dataclass(slots=True)
class Piece:
    """Input on its way to a worker, and output on its way back."""

    file: int
    data: bytes = b""
    is_first: bool = False
    is_last: bool = False
    lines: int = 0  # or records
    records: int = 0
    input_size: int = 0
    layout: Layout = Layout()
    failure: tuple[str, int, int] | None = None  # and its first and last line in the piece


class Scorer:
    def __init__(self, models: Sequence[RunningModel], job: Transform) -> None:
        self._models, self._job, self._processing = models, job, Processing(job)
        is_batched = any(w.batched for model in models for w in model.pool.ready.values())
        self._in_flight = _IN_FLIGHT_BATCHED if is_batched else _IN_FLIGHT

    async def score(self, pieces: Sequence[Piece]) -> None:
        """Puts each one's output in place of its input."""
        outputs: list[list[bytes]] = [[] for _ in pieces]
        requests = self._requests(pieces, outputs)

        async def keep_sending() -> None:
            for piece, output, place, group in requests:
                try:
                    output[place] = await self._output(group, piece.layout)
                except BadRecord as error:
                    _fail(piece, error)

        await asyncio.gather(*[keep_sending() for _ in range(self._in_flight)])
        for piece, output in zip(pieces, outputs, strict=True):
            piece.data = b"" if piece.failure else b"".join(output)

    def _requests(
        self, pieces: Sequence[Piece], outputs: list[list[bytes]]
    ) -> Iterator[tuple[Piece, list[bytes], int, list[Record]]]:
        for piece, output in zip(pieces, outputs, strict=True):
            for place, group in enumerate(self._groups(piece)):
                if piece.failure:
                    break
                output.append(b"")
                yield piece, output, place, group

    def _groups(self, piece: Piece) -> list[list[Record]]:
        job = self._job
        found, piece.lines = records.split(piece.data, job.split_type)
        piece.records = len(found)
        is_csv = job.split_type == "Line" and media.essence(job.content_type) == media.CSV
        quoted = (each for each in found if b'"' in each.payload) if is_csv else ()
        if cut := next(
            (each for each in quoted if piece.layout.ends_in_quotes(each.payload)), None
        ):
            if piece.is_first and piece.is_last and job.groups_records and not job.reads_records:
                return [[Record(1, piece.data, piece.data)]]  # Nothing cuts it.
            message = (
                "A quoted field has a line break, where the file would be cut. Use JSON Lines."
            )
            _fail(piece, BadRecord(message, cut.number))
        return [found] if job.groups_records and found else [[each] for each in found]

    async def _output(self, group: list[Record], layout: Layout) -> bytes:
        reply = await self._reply(group, layout, self._job.max_retries)
        if reply.status < 300:
            return self._processing.output(group, layout, reply)
        # Halves are sent until the first record that fails is found. A hang is not sought.
        while len(group) > 1 and reply.status != 504:
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                if (found := await self._reply(half, layout, 0)).status >= 300:
                    group, reply = half, found
                    break
            else:
                break
        raise BadRecord(_gist(reply), group[0].number, group[-1].number)

    async def _reply(self, group: list[Record], layout: Layout, retries: int) -> Response:
        body = self._processing.body(group, layout)
        while (reply := await self._through_all(body)).status >= 500 and retries:
            retries -= 1
        return reply

    async def _through_all(self, body: bytes) -> Response:
        reply = Response(body, self._job.content_type)
        for model in self._models:
            accept = self._processing.accept if model is self._models[-1] else None
            named = {"content-type": reply.content_type, "accept": accept}
            reply = await _call(model, reply.body, {k: v for k, v in named.items() if v})
            if reply.status >= 300:
                break
        return reply


async def _call(model: RunningModel, body: bytes, headers: dict[str, str]) -> Response:
    """A request that had not begun is not to blame, and is sent again."""
    while True:
        relay = Relay(b"")
        try:
            reply = await relay.exchange(Request(body, headers), model.queue.submit)
            return await whole(reply, _MAX_REPLY_MB)
        except RequestError as error:
            if relay.has_begun or error.status not in (503, 504) or model.lasting_fault:
                return Response.of_error(error, "")
        finally:
            relay.close()
        await asyncio.sleep(0.5)


def _fail(piece: Piece, error: BadRecord) -> None:
    if not piece.failure or error.first < piece.failure[1]:
        piece.failure = str(error), error.first, error.last


def _gist(reply: Response) -> str:
    message = reply.body[:1000].decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        message = str(json.loads(reply.body)["message"])[:1000]
    return f"The model answered {reply.status}: {' '.join(message.split())}"
