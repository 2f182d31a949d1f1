"""A worker's life: it loads the model and serves it on the main thread, as a container did."""

from __future__ import annotations

import atexit
import json
import os
import signal
import socket
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ...configs import LoadError
from .. import description, timing
from ..errors import Unhealthy
from ..interface import Handler
from ..planning.launch import Launch
from . import device, loading
from .answering import Batches, Call, answer
from .channel import Channel, RemoteJobs, RemoteMetrics
from .permits import Permits
from .protocol import (
    Broken,
    Cancel,
    Described,
    Finished,
    JobAnswer,
    LoadFailed,
    Message,
    Progress,
    Ready,
    Retrying,
    Room,
    Stop,
    Submit,
    Taken,
)
from .threads import MathThreads

_PROGRESS_EVERY_S = 0.05
_GPU_CHECK_EVERY_S = 1


def run(launch: Launch, folder: Path, connection: socket.socket, permits: Permits) -> None:
    _Worker(launch, Channel(connection), permits).run(folder)


class _Worker:
    def __init__(self, launch: Launch, channel: Channel, permits: Permits) -> None:
        self._launch, self._channel, self._permits = launch, channel, permits
        # A child process must not take a request's permit.
        os.register_at_fork(after_in_child=permits.close)
        self._jobs = RemoteJobs(channel)
        self._threads = MathThreads(launch.threads)
        self._calls: dict[int, Call] = {}
        # Passes calls from the listener thread to the answering threads. None stops one of those.
        self._inbox: SimpleQueue[list[Call] | None] = SimpleQueue()
        self._taking = threading.Lock()
        self._batches: Batches | None = None
        self._takes_turns = self._shares_writes = False
        self._batches_received = self._room_after = 0
        self._thread_limit: int | None = None
        self._progress_at = 0.0

    def run(self, folder: Path) -> None:
        not_mounted = loading.mount(self._launch, folder)  # No thread may have started yet.
        threading.Thread(target=self._listen, name="rehost-listener", daemon=True).start()
        try:
            metrics = RemoteMetrics(self._channel)
            handler = loading.load(self._launch, folder, metrics, self._jobs, not_mounted)
        except LoadError as error:
            self._channel.send(LoadFailed(str(error)))
            return
        if handler.batched:
            self._batches = Batches(handler, self._ask_for_more, self._channel.send)
            self._shares_writes = handler.is_tabular
            timing.on_progress(self._report_progress)
        description.on_change(lambda: self._channel.send(Described(self._describe(handler))))
        self._channel.send(
            Ready(self._describe(handler), handler.batched, handler.threads, handler.stop_s)
        )
        if self._launch.gpu:
            threading.Thread(target=self._watch_gpu, name="rehost-gpu", daemon=True).start()
        try:
            handler.host(lambda: self._serve(handler))
        except Unhealthy as error:
            self._send(Broken(str(error)))
        handler.close()
        atexit._run_exitfuncs()

    def _describe(self, handler: Handler) -> dict[str, Any]:
        # A script may put any value into its description.
        return json.loads(json.dumps(loading.describe(self._launch, handler), default=str))

    def _serve(self, handler: Handler) -> None:
        if self._batches:
            self._answer_batches(self._batches)
            return
        self._takes_turns = handler.threads == 1
        for _ in range(handler.threads - 1):
            threading.Thread(target=self._answer_each, args=[handler], daemon=True).start()
        self._answer_each(handler)

    def _listen(self) -> None:
        batch: list[Call] = []
        try:
            for message in self._channel:
                if isinstance(message, Submit):
                    batch.append(Call(message, self._send))
                    self._calls[message.call] = batch[-1]
                    if message.ends_batch:
                        self._thread_limit = message.threads
                        self._hand_on(batch)
                        batch = []
                elif isinstance(message, (Cancel, Taken)):
                    self._tell_call(message)
                elif isinstance(message, JobAnswer):
                    self._jobs.answered(message)
                elif isinstance(message, Stop):
                    self._inbox.put(None)
        finally:
            os.killpg(0, signal.SIGKILL)  # The replica has gone.

    def _tell_call(self, message: Cancel | Taken) -> None:
        if call := self._calls.get(message.call):
            if isinstance(message, Cancel):
                call.cancel()
            else:
                call.note_taken(message.weight)
            if self._batches:
                self._batches.wake()

    def _hand_on(self, batch: list[Call]) -> None:
        if self._batches:
            self._batches.add(batch)  # The scheduler may be running, and then starts them at once.
            self._batches_received += 1
            # The scheduler may have asked for more before this batch was counted.
            self._batches.wake()
            self._inbox.put([])
        else:
            for call in batch:
                self._inbox.put([call])

    def _answer_each(self, handler: Handler) -> None:
        while (calls := self._take_next()) is not None:
            self._threads.apply(self._thread_limit)
            answer(handler, calls.pop())
        self._channel.send()  # Flush the buffered messages.
        self._inbox.put(None)  # Stop the next thread too.

    def _take_next(self) -> list[Call] | None:
        with self._taking:  # The replica counts on permits going to the earliest calls.
            calls = self._inbox.get()
            if calls and not self._permits.take():
                calls[0].cancel()
        return calls

    def _answer_batches(self, batches: Batches) -> None:
        while self._inbox.get() is not None:
            self._threads.apply(self._thread_limit)
            batches.run()

    def _ask_for_more(self) -> None:
        # The number of threads can change only between two runs, so this run must end first.
        received = self._batches_received
        if received > self._room_after and not self._threads.differs(self._thread_limit):
            self._room_after = received
            self._channel.send(Room(received))

    def _send(self, *messages: Message) -> None:
        for message in messages:
            if isinstance(message, Finished):
                del self._calls[message.call]
        # `Finished` may be buffered if a write follows soon: the next call's `Begun`, or the flush
        # when the batch pauses.
        is_followed = self._shares_writes or (self._takes_turns and not self._inbox.empty())
        self._channel.send(
            *messages, more_follow=is_followed and isinstance(messages[-1], Finished)
        )
        if isinstance(messages[-1], Broken):
            os._exit(1)

    def _report_progress(self, will_retry: bool) -> None:
        if will_retry:
            self._channel.send(Retrying())
        elif time.monotonic() - self._progress_at > _PROGRESS_EVERY_S:
            self._progress_at = time.monotonic()
            self._channel.send(Progress())

    def _watch_gpu(self) -> None:
        """Finds a fault that the script hid behind status 200, or that came while it was idle."""
        while not (fault := device.lasting_fault()):
            time.sleep(_GPU_CHECK_EVERY_S)
        self._send(Broken(fault))
