"""A worker's end of the socket to its replica, and the services that it reaches through it."""

from __future__ import annotations

import itertools
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from queue import SimpleQueue
from typing import Any

from ..errors import RequestError
from ..jobs import Job, Jobs, JobStatus
from ..metrics import Kind, Metrics
from .protocol import Decoder, JobAnswer, JobQuestion, Message, Metric, encode

_BLOCK = 1 << 16


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._held: list[Message] = []
        self._held_size = 0  # the total size of the buffered messages' bodies
        # The replica learns of this worker's end when the socket closes, so no child may keep it.
        os.register_at_fork(after_in_child=connection.close)

    def send(self, *messages: Message, more_follow: bool = False) -> None:
        """Send messages, from any thread. A process that the script forked sends nothing.

        With `more_follow`, small messages are buffered, because each write wakes the replica, which
        costs more than a fast model's prediction.
        """
        if not (messages or self._held) or os.getpid() != self._pid:
            return
        size = sum(len(getattr(each, "body", b"")) for each in messages)
        with self._lock:
            size += self._held_size
            if more_follow and size < _BLOCK:
                self._held += messages
                self._held_size = size
            elif unsent := [*self._held, *messages]:
                pieces, self._held, self._held_size = encode(unsent), [], 0
                for piece in [b"".join(pieces)] if size < _BLOCK else pieces:
                    self._connection.sendall(piece)

    def __iter__(self) -> Iterator[Message]:
        decoder = Decoder()
        with suppress(ConnectionError):
            while data := self._connection.recv(_BLOCK):
                yield from decoder.feed(data)


class RemoteMetrics(Metrics):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def record(self, kind: Kind, name: str, value: float, tags: Mapping[str, str]) -> None:
        labels = {str(key): str(tag) for key, tag in tags.items()}
        self._channel.send(Metric(kind, str(name), float(value), labels))


class RemoteJobs(Jobs):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._numbers = itertools.count()
        self._asked: dict[int, SimpleQueue[JobAnswer]] = {}

    def start(self, job: Job) -> None:
        self._ask("start", asdict(job))

    def status(self, job_id: str) -> JobStatus | None:
        return self._ask("status", job_id)

    def stop(self, job_id: str) -> JobStatus | None:
        return self._ask("stop", job_id)

    def answered(self, answer: JobAnswer) -> None:
        self._asked.pop(answer.question).put(answer)

    def _ask(self, method: str, argument: Any) -> JobStatus | None:
        number = next(self._numbers)
        answers = self._asked[number] = SimpleQueue()
        self._channel.send(JobQuestion(number, method, argument))
        answer = answers.get()
        if answer.error:
            raise RequestError(answer.error)
        return JobStatus(**answer.status) if answer.status else None
