"""A model in real worker processes behind the real queue, without Ray or HTTP."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import contextmanager

from rehost.configs import ModelArgs
from rehost.deployments.protocols import web
from rehost.deployments.replica.model import RunningModel
from rehost.deployments.replica.multi_model import MultiModel
from rehost.deployments.requests.pending import PendingRequest
from rehost.deployments.requests.streams import StreamBroken
from rehost.deployments.telemetry.outcomes import Observer
from rehost.handlers import RequestError
from rehost.handlers.worker.placement import Placement

from . import eventually
from .local import Answer, planned, request


class Outcomes(Observer):
    """Keeps what a queue or a model's client tells of its requests."""

    def __init__(self):
        self.all, self.unheard, self.lost = [], [], 0

    def ended(self, outcome):
        self.all.append(outcome)

    def answered_for(self, state, outcome):
        self.all.append(outcome)

    def failed_unheard(self, request_id, traceback):
        self.unheard.append(traceback)

    def worker_lost(self):
        self.lost += 1

    async def take_from(self, state, link):
        pass


class Callers:
    """Calls whatever `submit` leads to, from any thread."""

    def __init__(self, loop, submit):
        self.loop, self._submit = loop, submit

    def __call__(self, *values, **named):
        return self.send(*values, **named).result(120)

    def send(self, *values, **named):
        """A future, whose cancelling is a caller who leaves. Requests queue in the order sent."""
        return self.run(self._exchange(request(*values, **named)))

    def together(self, requests):
        async def all_of():
            return await asyncio.gather(*map(self._exchange, requests))

        return self.run(all_of()).result(120)

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def _exchange(self, asked):
        try:
            response = await PendingRequest(asked).response(self._submit)
        except RequestError as error:
            response = web.error_response(error, asked.id)
        chunks, broken = [], None
        try:
            if isinstance(response.chunks, AsyncIterator):
                async for chunk in response.chunks:
                    chunks.append(chunk)
        except StreamBroken as error:
            broken = str(error)
        body, headers = response.body + b"".join(chunks), dict(response.headers)
        return Answer(response.status, body, response.content_type, headers, chunks, broken)


class Spawned(Callers):
    def __init__(self, loop, running):
        super().__init__(loop, running.queue.submit)
        self.running = running

    @property
    def description(self):
        return self.run(self.running.describe()).result(60)

    def until(self, **facts):
        return eventually(
            lambda: facts.items() <= (found := self.description).items() and found,
            60,
            lambda: self.description,
        )


def spawned(source, placement=None, observer=None, batcher=None, **args):
    placement = placement or Placement("test", 2)
    return _running(RunningModel.start(planned(source, **args), placement, observer, batcher))


def spawned_collection(source, **args):
    async def start():
        given = ModelArgs.parse({"source": str(source), "multi_model": True, **args})
        return MultiModel(given, Placement("test", 2))

    return _running(start())


@contextmanager
def _running(starting):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        running = asyncio.run_coroutine_threadsafe(starting, loop).result(300)
        try:
            yield Spawned(loop, running)
        finally:
            asyncio.run_coroutine_threadsafe(running.close(), loop).result(60)
    finally:
        asyncio.run_coroutine_threadsafe(_cancel_other_tasks(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _cancel_other_tasks():
    """`@serve.batch` keeps one running for good."""
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
