"""An HTTP client that is light enough to share two cores with the server."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import httptools
import uvloop

RUN_LIMIT_S = 300


@dataclass(frozen=True)
class Call:
    path: str
    body: bytes
    content_type: str = "application/json"
    leaves: bool = False  # without waiting for the answer
    headers: str = ""  # further lines


@dataclass(frozen=True)
class CallOutcome:
    status: int  # 0 if the connection broke
    body: bytes
    seconds: float
    sent_at: float  # by time.perf_counter()


class Connection:
    """One keep-alive connection to a port on loopback."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._pieces: list[bytes] = []
        self._complete = self._closing = False

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name.lower(), value.lower()) == (b"connection", b"close"):
            self._closing = True

    def on_message_complete(self) -> None:
        self._complete = True

    async def send(self, call: Call) -> CallOutcome:
        started = time.perf_counter()
        self._pieces, self._complete, self._closing = [], False, False
        parser = httptools.HttpResponseParser(self)
        head = (
            f"POST {call.path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {call.content_type}\r\n"
            f"{call.headers}Content-Length: {len(call.body)}\r\n\r\n"
        )
        try:
            self._streams = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
            reader, writer = self._streams
            writer.write(head.encode() + call.body)
            if call.leaves:
                await asyncio.sleep(0.002)
            while not (self._complete or call.leaves) and (data := await reader.read(1 << 20)):
                parser.feed_data(data)
        except (OSError, RuntimeError):
            pass
        if self._closing or not (self._complete and parser.get_status_code() in (200, 503)):
            self.close()
        status = parser.get_status_code() if self._complete else 0
        return CallOutcome(status, b"".join(self._pieces), time.perf_counter() - started, started)

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None


def run(
    port: int, calls: Iterable[Call], callers: int, limit_s: float = RUN_LIMIT_S
) -> tuple[list[CallOutcome], float]:
    """Sends each call once. Returns the outcomes in order, and the seconds until the last."""
    outcomes: dict[int, CallOutcome] = {}
    upcoming = iter(enumerate(calls))

    async def caller() -> None:
        connection = Connection(port)
        try:
            for index, call in upcoming:
                outcomes[index] = await connection.send(call)
        finally:
            connection.close()

    async def everyone() -> float:
        started = time.perf_counter()
        await asyncio.wait_for(asyncio.gather(*[caller() for _ in range(callers)]), limit_s)
        return time.perf_counter() - started

    seconds = uvloop.run(everyone())
    return [outcomes[index] for index in range(len(outcomes))], seconds


def run_at_rate(port: int, calls: Sequence[Call], per_s: float) -> tuple[list[CallOutcome], float]:
    """As `run`, but each call is sent at its time, even if earlier ones are unanswered."""
    idle: list[Connection] = []

    async def send(call: Call) -> CallOutcome:
        connection = idle.pop() if idle else Connection(port)
        outcome = await connection.send(call)
        idle.append(connection)
        return outcome

    async def everyone() -> tuple[list[CallOutcome], float]:
        started, sent = time.perf_counter(), []
        for index, call in enumerate(calls):
            await asyncio.sleep(started + index / per_s - time.perf_counter())
            sent.append(asyncio.create_task(send(call)))
        outcomes = await asyncio.wait_for(asyncio.gather(*sent), RUN_LIMIT_S)
        for connection in idle:
            connection.close()
        return outcomes, time.perf_counter() - started

    return uvloop.run(everyone())
