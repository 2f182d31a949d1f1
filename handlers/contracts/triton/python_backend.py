"""Triton's python backend, which runs a model.py."""

from __future__ import annotations

import asyncio
import importlib
import inspect
import json
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ....configs import LoadError
from ...batching.scheduler import BatchedCall
from ...errors import RequestError, summary
from . import BACKEND_UTILS, backend_utils
from .auto_complete import ModelConfig
from .models import Call, Model, Result, Source
from .scopes import Scope


class PythonModel(Model):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        # Import the stand-in before a copy among the model's files can shadow it.
        importlib.import_module(BACKEND_UTILS)
        self._scope = Scope(source)
        self._lock = threading.RLock()  # A script may call this model from several threads.
        self._loop: asyncio.AbstractEventLoop | None = None
        with self._scope.running():
            kind = self._scope.import_script().TritonPythonModel
            if not hasattr(kind, "execute"):
                raise LoadError("TritonPythonModel must define execute(self, requests).")
            if source.server.settings.completes_configs and hasattr(kind, "auto_complete_config"):
                completed = kind.auto_complete_config(ModelConfig(json.dumps(self.config)))
                if not isinstance(completed, ModelConfig):
                    raise LoadError("auto_complete_config must return the config that it is given.")
                self.config.update(completed.as_dict())
            self.settle()
            self._script = kind()
            if hasattr(self._script, "initialize"):
                self._script.initialize(self._arguments())
        # Use a BatchedCall even without dynamic batching. It runs outside the request's greenlet,
        # so `execute` cannot pause when it calls another model, and never runs twice at once.
        retry = source.server.batch.retry is not False
        self._execute = BatchedCall(self._run, self.max_joined_rows, retry=retry)

    def run(self, call: Call) -> Result:
        shapes = frozenset(
            (name, None if self.inputs[name]["allow_ragged_batch"] else values.shape[1:])
            for name, values in call.inputs.items()
        )
        result = self._execute(call, key=shapes, rows=self.rows(call.inputs))
        if isinstance(result, RequestError):
            raise result
        return result

    def is_ready(self) -> bool:
        with self._scope.running():
            return not hasattr(self._script, "is_ready") or self._script.is_ready() is True

    def close(self) -> None:
        if hasattr(self._script, "finalize"):
            with self._scope.running():
                self._script.finalize()

    def _arguments(self) -> dict[str, str]:
        group = self.config["instance_group"][0]
        return {
            "model_config": json.dumps(self.config, separators=(",", ":"), ensure_ascii=False),
            "model_instance_kind": group["kind"][len("KIND_") :],
            "model_instance_name": f"{group['name']}_0",
            "model_instance_device_id": "0",
            "model_repository": str(self.source.folder),
            "model_version": str(self.source.version),
            "model_name": self.name,
        }

    def _run(self, calls: list[Call]) -> list[Result | RequestError]:
        requests = [backend_utils.request_for(call, self) for call in calls]
        with self._lock, self._scope.running():
            try:
                responses = self._script.execute(list(requests))
                if inspect.iscoroutine(responses):
                    responses = self._finish(responses)
            except MemoryError:
                raise
            except Exception as error:
                status = 507 if type(error).__name__ == "OutOfMemoryError" else 500
                message = f"The model {self.name} failed: {summary(error)}"
                raise RequestError(message, status) from error
            if responses is None:  # The script has used the response senders instead.
                responses = [None] * len(calls)
            if not isinstance(responses, list) or len(responses) != len(calls):
                raise RequestError(
                    f"The model {self.name} must return a list with one response for each request."
                )
            return list(map(backend_utils.outcome, requests, responses))

    def _finish(self, work: Coroutine[Any, Any, Any]) -> Any:
        self._loop = self._loop or asyncio.new_event_loop()
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # Another async model is the caller, and a thread can run only one event loop.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._loop.run_until_complete, work).result()
        return self._loop.run_until_complete(work)
