"""The container's request paths: nginx's converter, or Python with or without a script."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import quote

import requests

from ....configs import LoadError
from ... import timing
from ...codecs import media, text
from ...errors import BadRequest, RequestError, text_of
from ...interface import Handler, Request, Response
from ...planning.archive import Archive
from ...runtimes import saved_model
from ...worker import usercode
from ...worker.placement import LoadInputs
from ..container.process import enter_container
from ..container.variables import is_multi_model, whole_number
from . import bundles, converter
from .listener import Listener
from .serving import Serving, error_body

_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"
_LAST_TO_ECHO_ACCEPT = (2, 19)


def load(given: LoadInputs) -> Handler:
    archive, script = given.archive, given.script
    for pool in ("INTRA", "INTER"):
        if threads := whole_number(archive.env, f"SAGEMAKER_TFS_{pool}_OP_PARALLELISM"):
            os.environ[f"TF_NUM_{pool}OP_THREADS"] = str(threads)
    saved_model.use_device(given.placement)
    serving, code = Serving(archive), script.parent if script else archive.root / "code"
    if script is None:
        is_python = (code / "requirements.txt").exists() or (code / "lib").exists()
        return (PassThrough if is_python or is_multi_model(archive.env) else Converter)(
            serving, archive
        )
    # Add lib/ only after TensorFlow is imported: in the container, TensorFlow Serving did not see
    # these packages.
    usercode.lead_import_path(*([archive.script / "lib"] if archive.script else []), code / "lib")
    enter_container(given)
    return Script(serving, archive, script)


class Context(NamedTuple):
    model_name: str | None
    model_version: str | None
    method: str | None
    rest_uri: str
    grpc_port: None
    channel: None
    custom_attributes: str | None
    request_content_type: str
    accept_header: str
    content_length: int
    timeout: int


class _Base(Handler):
    def __init__(self, serving: Serving, archive: Archive) -> None:
        self._serving, self._archive = serving, archive
        self.batching = (
            "not batched: if the model treats each row alone, set batch.merge or "
            "SAGEMAKER_TFS_ENABLE_BATCHING"
        )
        if serving.batched:
            self.batched = True
            self.batching = (
                f"stacked: up to {serving.batched.max_rows} rows of equal shape share a call"
            )

    def describe(self) -> dict[str, Any]:
        versions = {name: list(each) for name, each in self._serving.models.items()}
        return {"savedModels": versions, "defaultModel": self._serving.default_name}

    def error_response(self, error: RequestError, request: Request) -> Response:
        return Response(error_body(error.message), media.JSON, error.status)

    def _asked(self, request: Request) -> tuple[str | None, str | None, str | None]:
        """The model's name, version and method, where the caller chose them."""
        found = dict(re.findall(r"tfs-([a-z-]+)=([^,]+)", request.headers.get(_ATTRIBUTES, "")))
        if is_multi_model(self._archive.env) and len(self._serving.models) == 1:
            # TargetModel has already chosen the model.
            found["model-name"] = self._serving.default_name
        return found.get("model-name"), found.get("model-version"), found.get("method")

    def _target(self, request: Request) -> tuple[str, str | None, str]:
        name, version, method = self._asked(request)
        if not (name := name or self._serving.default_name):
            raise BadRequest(bundles.no_default(list(self._serving.models)))
        return name, version, method or "predict"

    def _path(self, request: Request, escape: Any = str) -> str:
        name, version, method = (each and escape(each) for each in self._target(request))
        return f"/v1/models/{name}{f'/versions/{version}' if version else ''}:{method}"


class Converter(_Base):
    def handle(self, request: Request) -> Response:
        timing.stage("decode")
        converted = converter.to_request(request.body, request.content_type)
        timing.stage("model")
        body, label = self._serving.call(*self._target(request), converted), media.JSON
        accepted = request.headers.get("accept", "").replace(" ", "").split(",")
        if {media.JSON, media.JSON_LINES} & set(accepted):
            body = body.replace(b"\n", b"")  # A batch transform expects one line per request.
            if self._archive.image_version <= _LAST_TO_ECHO_ACCEPT:
                label = media.label(accepted[0], media.JSON)
        return Response(body, label)


class PassThrough(_Base):
    def handle(self, request: Request) -> Response:
        status, body = self._serving.answer("POST", self._path(request), request.body)
        return Response(
            body, media.label(request.headers.get("accept") or media.JSON, media.JSON), status
        )


class Script(_Base):
    def __init__(self, serving: Serving, archive: Archive, path: Path) -> None:
        super().__init__(serving, archive)
        self._listener = Listener(serving)
        os.environ["TFS_REST_PORTS"] = os.environ["TFS_REST_PORT"] = str(self._listener.port)
        os.environ["TFS_DEFAULT_MODEL_NAME"] = str(serving.default_name)
        instances = whole_number(archive.env, "SAGEMAKER_TFS_INSTANCE_COUNT") or 1
        self._wait_s = whole_number(archive.env, "SAGEMAKER_TFS_WAIT_TIME_SECONDS", 55 // instances)
        # Exempt localhost from any HTTP proxy, which could not reach the listener.
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")  # noqa: SIM112
        if direct != "*":
            os.environ["no_proxy"] = ",".join(filter(None, [direct, "localhost"]))  # noqa: SIM112
        self._script: ModuleType = usercode.import_file(path)
        self._hooks = ["handler"]
        if hasattr(self._script, "handler"):
            self.batched, self.batching = (
                False,
                "not batched: the script's handler calls the model itself",
            )
        else:
            self._hooks = ["input_handler", "output_handler"]
        if not all(callable(getattr(self._script, hook, None)) for hook in self._hooks):
            raise LoadError(
                f"{path.name} must define handler, or both input_handler and output_handler."
            )

    def handle(self, request: Request) -> Response:
        context = Context(
            *self._asked(request),
            f"http://localhost:{self._listener.port}{self._path(request, _escaped)}",
            None,
            None,
            request.headers.get(_ATTRIBUTES),
            request.content_type or media.JSON,
            request.headers.get("accept") or media.JSON,
            len(request.body),
            self._wait_s,
        )
        try:
            result = self._run(request, context)
        except RequestError:
            raise
        except Exception as error:
            raise RequestError(
                text_of(error)[:2000] or type(error).__name__, _status_of(error)
            ) from error
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise RequestError(
                f"{self._hooks[-1]} must return a pair: the body and its content type."
            )
        body = b"" if result[0] is None else text.as_bytes(result[0])
        return Response(body, media.label(str(result[1] or media.JSON), media.JSON))

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "hooks": dict.fromkeys(self._hooks, "script")}

    def close(self) -> None:
        self._listener.close()

    def _run(self, request: Request, context: Context) -> Any:
        data = io.BytesIO(request.body)
        if self._hooks == ["handler"]:
            return self._script.handler(data, context)
        timing.stage("decode")
        given = self._script.input_handler(data, context)
        timing.stage("model")
        # Build the body that `requests.post` would send, but skip the trip through the listener.
        sent: Any = requests.Request("POST", context.rest_uri, data=given).prepare().body or b""
        # The script returned a file or a generator.
        if not isinstance(sent, (bytes, bytearray, str)):
            sent = b"".join(map(text.as_bytes, sent))
        response = requests.Response()
        response.status_code, body = self._serving.answer(
            "POST", self._path(request), text.as_bytes(sent)
        )
        response.raw, response.url, response.encoding = io.BytesIO(body), context.rest_uri, "utf-8"
        response.headers["Content-Type"] = media.JSON
        timing.stage("encode")
        return self._script.output_handler(response, context)


def _escaped(part: str) -> str:
    return quote(part, safe="")


def _status_of(error: Exception) -> int:
    is_falcons = any(
        c.__name__ == "HTTPError" and c.__module__.startswith("falcon") for c in type(error).__mro__
    )
    return getattr(error, "status_code", 500) if is_falcons else 500
