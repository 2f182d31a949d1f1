from __future__ import annotations

import json
from functools import partial
from typing import Any

from ....configs.cortex import Api
from ... import acceleration, timing
from ...batching.scheduler import BatchedCall, Miscounted
from ...codecs import media
from ...errors import RequestError
from ...interface import Handler, Request, Response
from ...planning.archive import Archive
from ...worker.placement import Placement
from . import payloads
from .payloads import CORS
from .predictors import Predictor
from .tracking import Tracker


class RealtimeHandler(Handler):
    def __init__(
        self, api: Api, predictor: Predictor, archive: Archive, placement: Placement
    ) -> None:
        self._api, self._predictor = api, predictor
        self._tracker = api.tracker and Tracker(*api.tracker, placement.metrics)
        self._info_route = ("GET", "/info" if api.style == "handler" else "")
        self._routes = {(verb, "") for verb in (*predictor.methods, "OPTIONS")} | {self._info_route}
        self._speedup = acceleration.accelerate(predictor.owner, archive.options, predictor.module)
        self._batched_predict: BatchedCall[Request, tuple[Any, dict[str, Any]]] | None = None
        size = archive.options.batch.max_size or 1
        if not api.batches_requests and self._speedup.merging:
            self.batched, self.batching = True, self._speedup.merging
        elif not api.batches_requests:
            self.threads = api.threads
            self.batching = f"not batched: {api.threads} at a time, as the YAML says"
        elif api.runtime == "tensorflow":
            self.batched = True
            self.batching = f"server-side: up to {size} rows share a call of the model"
        else:
            self.batched = True
            retry = bool(archive.options.batch.retry)
            self._batched_predict = BatchedCall(self._predict_lists, size, retry=retry)
            self.batching = f"server-side: the predictor gets lists of up to {size}"
        after = predictor.post_predict.names if predictor.post_predict else frozenset()
        self._wanted = {verb: method.names | after for verb, method in predictor.methods.items()}

    def serves(self, method: str, path: str) -> bool:
        return (method, path) in self._routes

    def handle(self, request: Request) -> Response:
        if request.method == "OPTIONS":
            return preflight(request)
        with self._predictor.holding_models():
            if (request.method, request.path) == self._info_route:
                return payloads.reply(self._info(), self._api.dialect)
            return self._predict(request)

    def describe(self) -> dict[str, Any]:
        hooks = dict.fromkeys(self._predictor.hooks, "script")
        return {"hooks": hooks, "cortexRelease": self._api.release, **self._speedup.describe()}

    def close(self) -> None:
        if self._predictor.client:
            self._predictor.client.close()

    def error_response(self, error: RequestError, request: Request) -> Response:
        message, status = f"{error.message} (request {request.id})", error.status
        flask = self._api.dialect.flask_errors
        if isinstance(error, payloads.MalformedJson):
            if not flask:
                return Response(json.dumps({"error": message}).encode(), media.JSON, status, [CORS])
            message = f"malformed json: {message}"
        elif flask and status == 500:
            message, status = f"prediction failed: error: {self._api.code}: predict: {message}", 406
        elif status == 500:
            message = f"internal server error: {message}"
        return Response(
            message.encode(errors="replace"), "text/plain; charset=utf-8", status, [CORS]
        )

    def _predict(self, request: Request) -> Response:
        predictor = self._predictor
        timing.stage("decode")
        arguments = self._arguments(request)
        timing.stage("model")
        if self._batched_predict and request.method == "POST":
            result, arguments = self._batched_predict(request)
        else:
            result = predictor.methods[request.method](**arguments)
        timing.stage("encode")
        if self._api.is_async and not isinstance(result, dict):
            raise RequestError(f"An AsyncAPI must return a dict, not a {type(result).__name__}.")
        callbacks = []
        if (
            predictor.returns_callbacks
            and isinstance(result, tuple)
            and len(result) == 2
            and callable(result[1])
        ):
            result, *callbacks = result
        if predictor.post_predict:
            callbacks.append(partial(predictor.post_predict, response=result, **arguments))
        response = payloads.reply(result, self._api.dialect)
        if callbacks:
            response.afterwards = [*response.afterwards, *callbacks]
        if self._tracker:
            self._tracker.track(result)
        return response

    def _arguments(self, request: Request) -> dict[str, Any]:
        found = payloads.arguments(request, self._wanted[request.method], self._api.dialect)
        return {**found, "request_id": request.id} if self._api.is_async else found

    def _predict_lists(self, requests: list[Request]) -> list[tuple[Any, dict[str, Any]]]:
        # Parse the requests again on each retry, because the predictor may modify a payload.
        each = [self._arguments(request) for request in requests]
        results = self._predictor.methods["POST"](
            **{name: [one[name] for one in each] for name in each[0]}
        )
        if not isinstance(results, list) or len(results) != len(requests):
            raise Miscounted(
                "With server_side_batching the predictor must return a list, one item a request."
            )
        return list(zip(results, each))

    def _info(self) -> dict[str, Any]:
        dialect, client = self._api.dialect, self._predictor.client
        message = "make a prediction by sending a post request to this endpoint with a json"
        about = {dialect.info_key: client.info(dialect.info_key)} if client else {}
        return {"message": f"{message} {dialect.payload_word}", **about}


def preflight(request: Request) -> Response:
    allowed = [
        ("access-control-allow-methods", "GET, POST, PUT, PATCH, DELETE, OPTIONS"),
        (
            "access-control-allow-headers",
            request.headers.get("access-control-request-headers", "*"),
        ),
    ]
    return Response(b"OK", "text/plain", headers=[CORS, *allowed])
