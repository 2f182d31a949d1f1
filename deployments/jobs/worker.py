"""A job's worker: one process, with one predictor built for that job."""

import json
import logging
import time
from dataclasses import replace
from typing import Any, cast

from ...configs import LoadError, ModelArgs
from ...handlers import loading, planning, secrets
from ...handlers.errors import summary
from ...handlers.jobs import JobWorker
from .. import logs, resources

log = logging.getLogger("rehost")


class WorkerActor:
    """Failures come back as values, so that any exception from a call means the process died."""

    def ping(self) -> None:
        return None

    def load(self, name: str, args: ModelArgs, spec: dict[str, Any]) -> str | None:
        logs.start_for_user_code(name)
        try:
            loaded = loading.load(planning.plan(args), replace(resources.placement(name), job=spec))
        except LoadError as error:
            return secrets.hidden(str(error))
        self._handler = cast(JobWorker, loaded.handler)
        return None

    def run(self, batch_id: str, payload: bytes) -> float | None:
        """The seconds that the batch took, or None if it failed."""
        started = time.monotonic()
        try:
            self._handler.run(batch_id, json.loads(payload))
        except Exception:
            log.exception("Batch %s failed.", batch_id)
            return None
        return time.monotonic() - started

    def complete(self) -> str | None:
        try:
            self._handler.complete()
        except Exception as error:
            log.exception("Completing the job failed.")
            return secrets.hidden(summary(error))
        return None
