"""An actor that holds the resources of one of a job's workers, and runs that worker."""

import asyncio
import json
import time
from dataclasses import replace
from typing import Any

from ...configs import LoadError
from ...handlers import Request, RequestError, Response, secrets
from ...handlers.jobs import COMPLETE, RUN
from ...handlers.planning import planner
from ...handlers.planning.plan import Plan
from ..cluster import keys, resources
from ..replica.launcher import DiedLoading
from ..replica.model import RunningModel
from ..requests.pending import PendingRequest
from ..telemetry import logs

_NO_TIMEOUT_S = 10**8  # A batch may take as long as its job may.


class WorkerDied(Exception):
    pass


async def started(name: str, plan: Plan, timeout_s: float, **placed: Any) -> RunningModel:
    """Start the model with one worker in a job's actor. `placed` overrides `Placement` fields."""
    await asyncio.to_thread(keys.learn)
    model = await asyncio.to_thread(planner.fetch, plan)
    model = model.with_args(workers=1, timeout_s=timeout_s)
    return await RunningModel.start(model, replace(resources.placement(name), **placed))


class WorkerActor:
    """Runs a job's batches.

    Model errors are returned, so an exception means that the worker died.
    """

    _model: RunningModel | None = None

    async def ping(self) -> None:
        if self._model and self._model.pool.is_down:
            raise WorkerDied

    async def load(self, name: str, plan: Plan, spec: dict[str, Any]) -> str | None:
        logs.start(name)
        try:
            self._model = await started(name, plan, _NO_TIMEOUT_S, job=spec)
        except DiedLoading:
            raise WorkerDied from None
        except LoadError as error:
            return secrets.hidden(str(error))
        return None

    async def run(self, batch_id: str, payload: bytes) -> float | None:
        """The seconds that the batch took, or None if it failed."""
        started = time.monotonic()
        response = await self._send(Request(payload, id=batch_id, path=RUN))
        return time.monotonic() - started if response.status == 200 else None

    async def complete(self) -> str | None:
        response = await self._send(Request(path=COMPLETE))
        return None if response.status == 200 else json.loads(response.body)["message"]

    async def _send(self, request: Request) -> Response:
        assert self._model
        try:
            return await PendingRequest(request).response(self._model.queue.submit)
        except RequestError:
            raise WorkerDied from None
