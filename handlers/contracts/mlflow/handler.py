"""Loads the model with its own MLflow, and passes each request to that release's scoring code."""

from __future__ import annotations

import csv
import json
import os
from contextlib import suppress
from importlib import import_module
from typing import Any

from ... import acceleration, secrets
from ...codecs import media, tables
from ...errors import BadRequest, RequestError
from ...interface import Handler, Request, Response
from ...worker.placement import LoadInputs
from ..container.wsgi import Wsgi
from . import bounds

_TEXT = "text/plain; charset=utf-8"


def load(given: LoadInputs) -> Handler:
    return Scoring(given)


class Scoring(Handler):
    batching = "not batched: an MLflow model may look across the rows of a request"

    def __init__(self, given: LoadInputs) -> None:
        archive = given.archive
        server = self._server = import_module("mlflow.pyfunc.scoring_server")
        self._release = import_module("mlflow.version").VERSION
        load_model = getattr(server, "load_model_with_mlflow_config", server.load_model)
        self._model = load_model(str(archive.root))
        self._speedup = acceleration.accelerate(self._model, archive.options)
        self._schema = self._model.metadata.get_input_schema()
        # If the schema names its inputs, MLflow itself refuses a CSV that has no header.
        has_names = self._schema and self._schema.has_input_names()
        self._checks_header = archive.env.get("SAGEMAKER_BATCH") == "true" and not has_names
        self._flask = None
        if given.parsed["uses_flask"]:
            app = server.init(self._model)
            app.config["PROPAGATE_EXCEPTIONS"] = True  # Flask's error page would hide the cause.
            self._flask = Wsgi(app)
        else:
            # `server.init` would set this variable, but it is not called, because the application
            # that some releases build fails on current Starlette.
            os.environ["_MLFLOW_IS_IN_SERVING_ENVIRONMENT"] = "true"

    def serves(self, method: str, path: str) -> bool:
        return super().serves(method, path) or (method == "GET" and path in ("/health", "/version"))

    def describe(self) -> dict[str, Any]:
        return {"mlflow": self._release, "readsCsvHeader": True, **self._speedup.describe()}

    def handle(self, request: Request) -> Response:
        if request.path:
            text = self._release if request.path == "/version" else "\n"
            return Response(text.encode(), media.JSON)
        if not request.content_type:
            raise RequestError("The request has no Content-Type. Set application/json or text/csv.")
        data = self._checked(request.body, media.essence(request.content_type))
        if self._flask:
            response = self._flask.handle(request)
        else:
            response = self._invoke(data, request.content_type)
        if response.status >= 400:  # The body may quote the model's exception.
            response.body = secrets.for_caller(response.body.decode(errors="replace")).encode()
        return response

    def error_response(self, error: RequestError, request: Request) -> Response:
        if error.status >= 500:
            return Response(error.message.encode(errors="replace"), _TEXT, error.status)
        body = {"error_code": "BAD_REQUEST", "message": error.message}
        return Response(json.dumps(body).encode(), media.JSON, error.status)

    def _checked(self, body: bytes, kind: str) -> Any:
        """Validate the body.

        Return its JSON object if it was parsed, so MLflow need not parse it.
        """
        is_large = len(body) > bounds.SMALL_BODY
        if kind == media.PARQUET:
            bounds.check_parquet(body)
        elif kind == media.CSV:
            if self._checks_header:
                _require_header(body)
            if is_large:
                bounds.check_csv(body)
        elif kind.startswith(media.JSON) and (is_large or not self._flask):
            with suppress(ValueError):  # MLflow reports bad JSON in its own words.
                value = json.loads(body)
                if is_large:
                    bounds.check_json(value)
                return value if isinstance(value, dict) else body
        return body

    def _invoke(self, data: Any, content_type: str) -> Response:
        try:
            text, status, kind = self._server.invocations(
                data, content_type, self._model, self._schema
            )
        except self._server.MlflowException as error:
            body = error.serialize_as_json().encode()
            return Response(body, media.JSON, error.get_http_status_code())
        return Response(text.encode(), _TEXT if kind == "text/plain" else kind, status)


def _require_header(body: bytes) -> None:
    """Refuse a CSV with no header, or a batch transform would silently lose its first row."""
    line = body.lstrip().partition(b"\n")[0].decode("utf-8-sig", errors="replace")
    cells = next(csv.reader(line.splitlines()), [])
    cells = cells[1:] if cells[:1] == [""] else cells  # Skip the unnamed index column.
    # pandas writes 0,1,2,... as the header of unnamed columns. With only one or two columns, that
    # could just as well be a row of values.
    is_numbered = len(cells) > 2 and cells == list(map(str, range(len(cells))))
    if any(map(tables.is_number, cells)) and not is_numbered:
        raise BadRequest(
            "The CSV starts with a row of values, which MLflow would take for the header and leave "
            "unscored. Start the file with a line of column names."
        )
