"""What both ends of the channel share: framing, write coalescing, and detecting a lost peer."""

import asyncio
import socket
from typing import Any

from ...handlers.worker import protocol
from ...handlers.worker.protocol import Message
from .messages import Heartbeat

# A node that vanishes closes no connection, so the kernel drops it after this much silence.
_SILENCE_S = 10
_HEARTBEAT_S = 1
# The other end counts as silent once this end has sent so many heartbeats without hearing from it.
SILENT_AFTER = 3


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._decoder = protocol.Decoder()
        self._transport: Any = None
        self._unsent: list[Message] = []
        # Count heartbeats rather than time, so that a pause of this process does not make the peer
        # look silent.
        self._unanswered_beats = 0

    @property
    def is_silent(self) -> bool:
        return self._unanswered_beats >= SILENT_AFTER

    def beat(self) -> None:
        """Sends a heartbeat, now and for as long as the connection lasts."""
        if self._transport:
            self._unanswered_beats += 1
            self.send(Heartbeat())
            self._loop.call_later(_HEARTBEAT_S, self.beat)

    def on_message(self, message: Message) -> None:
        raise NotImplementedError

    def send(self, message: Message) -> None:
        """Queue a message. All messages of one event loop iteration go out in a single write."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    def close(self) -> None:
        self._flush()
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        options = transport.get_extra_info("socket")
        options.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENCE_S // 2)
        options.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        options.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_S * 1000)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        self._unanswered_beats = 0
        for message in self._decoder.feed(data):
            self.on_message(message)

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and self._transport and not self._transport.is_closing():
            self._transport.writelines(protocol.encode(unsent))
