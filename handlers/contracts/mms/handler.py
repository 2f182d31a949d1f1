from __future__ import annotations

import copy
import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any
from urllib.parse import parse_qsl

from ... import acceleration, timing
from ...batching.scheduler import BatchedCall, Miscounted
from ...codecs import media
from ...errors import BadRequest
from ...interface import Handler, Request, Response
from ...planning.archive import Archive
from ...worker import usercode
from ...worker.placement import LoadInputs, Placement
from ..container import entry, hooks, request_data
from ..container.context import Context, Exchange
from ..container.process import enter_container
from ..container.results import encoded, is_tensor
from . import ENVELOPE, RAW_BODY, manifest, streaming


def load(given: LoadInputs) -> Handler:
    script = given.script
    # The handler may be a toolkit's service, which will then look for the script with the hooks.
    enter_container(replace(given, script=entry.peek(given.archive) or script))
    usercode.lead_import_path(*([script.parent] if script else []))
    return ServiceHandler(given.archive, given.placement)


@dataclass
class _Decoded:
    request: Request
    data: dict[str, Any] = field(default_factory=dict)
    content_types: dict[str, str] = field(default_factory=dict)
    is_malformed: bool = False


class ServiceHandler(Handler):
    def __init__(self, archive: Archive, placement: Placement) -> None:
        # Many handlers read only data[0], so both servers batch only when configured to.
        size = archive.options.batch.max_size or 1
        envelope = ENVELOPE.of(archive)
        # KServe's envelopes read the first request of a batch, and drop the others.
        is_kserve = envelope in ("kserve", "kservev2")
        size = 1 if is_kserve else size
        self.batched = size > 1
        self.batching = (
            f"handle() gets up to {size} requests at once"
            if size > 1
            else "not batched: set batch.max_size if handle() takes several requests"
        )
        if is_kserve:
            self.batching = f"not batched: the envelope {envelope} takes one request"
        described = manifest.read(archive)
        described["model"].setdefault("modelName", placement.name)
        self._context = Context(archive, placement, described, size)
        self._context.model_yaml_config = manifest.yaml_config(archive)
        # SageMaker's images turn the server's own decoding off.
        self._raw = RAW_BODY.of(archive)
        if self._raw is None:
            self._raw = bool(archive.env.get("SAGEMAKER_HANDLER"))
        self._point = point = manifest.entry_point(archive)
        if point.file and "." not in point.module:
            module = usercode.import_file(point.file)
        else:
            module = importlib.import_module(point.module)
        if torchserve := sys.modules.get("ts"):
            self._context.system_properties["server_version"] = torchserve.__version__
        self._service, owner = _start(module, point.function, self._context)
        if envelope:
            wrappers = importlib.import_module(f"ts.torch_handler.request_envelope.{envelope}")
            self._service = _own_classes(wrappers)[0](self._service).handle
        self._speedup = acceleration.accelerate(owner, archive.options, module)
        # TorchServe's built-in handlers have no side effects, so a failed batch is safe to retry.
        is_built_in = not point.file and point.module.startswith("ts.torch_handler.")
        self._batched = BatchedCall(
            self._run, size, retry=archive.options.batch.retry or is_built_in
        )

    def handle(self, request: Request) -> Response:
        # BaseHandler applies the first request's `explain` or `describe` header to its whole batch,
        # so such a request must run alone.
        is_special = "True" in (request.headers.get("explain"), request.headers.get("describe"))
        if self.batched and not is_special:
            timing.stage("decode")
            decoded = self._decode(request)
            timing.stage("model")
            # A malformed body will likely fail the handler, so it gets a batch of its own.
            return _response_or_raise(
                self._batched(decoded, key=object() if decoded.is_malformed else None)
            )
        return streaming.run(
            lambda: _response_or_raise(self._run([self._decode(request)])[0]), self._context
        )

    def describe(self) -> dict[str, Any]:
        name = f"{self._point.module}:{self._point.function or 'handle'}"
        return {
            "hooks": {name: "script" if self._point.file else "default"},
            **self._speedup.describe(),
        }

    def _decode(self, request: Request) -> _Decoded:
        found = _Decoded(request)
        # Both servers pass query parameters to the handler like form fields.
        query = parse_qsl(request.query, keep_blank_values=True)
        parts: dict[str, Any] = {name: (value.encode(), None) for name, value in query}
        if request.body or request.headers.get("describe") != "True":
            parts.update(request_data.parts(request))
        for name, (content, content_type) in parts.items():
            found.content_types[name] = (content_type or "").partition(";")[0]
            try:
                found.data[name] = request_data.decoded(content, content_type, bool(self._raw))
            except BadRequest:  # TorchServe passes an undecodable body to the handler as bytes.
                found.data[name], found.is_malformed = bytearray(content), True
        return found

    def _run(self, requests: list[_Decoded]) -> list[Response | Exception]:
        exchanges = self._context.begin([each.request for each in requests])
        for exchange, each in zip(exchanges, requests):
            for name, content_type in each.content_types.items():
                exchange.get_request_properties().setdefault(name, {"content-type": content_type})
        data = [each.data for each in requests]
        # The handler may modify its data before it fails.
        if self._batched.retry and len(data) > 1:
            data = copy.deepcopy(data)
        try:
            results = self._service(data, self._context)
        except Exception as error:
            if stated := hooks.stated(error):
                raise stated from error
            raise
        if not isinstance(results, list) or len(results) != len(requests):
            found = f"{len(results)} items" if isinstance(results, list) else type(results).__name__
            raise Miscounted(
                f"handle() must return a list with one item a request ({len(requests)}), "
                f"not {found}."
            )
        return list(map(_encoded, exchanges, results))


def _response_or_raise(outcome: Response | Exception) -> Response:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _encoded(exchange: Exchange, result: Any) -> Response | Exception:
    """Encode one result. An error is returned, not raised, so that it fails only this request."""
    try:
        response = exchange.response()
        response.body = encoded(result)
    except Exception as error:
        return error
    if not (isinstance(result, (str, bytes, bytearray)) or is_tensor(result)):
        response.content_type = response.content_type or media.JSON
    # In a batch, intermediate responses are held back until the whole batch is done.
    if exchange.sent_ahead:
        response.body, response.chunks = b"", iter([*exchange.sent_ahead, response.body])
    return response


def _start(
    module: ModuleType, function: str | None, context: Context
) -> tuple[Callable[..., Any], object]:
    """Loads the model. Returns the function that serves it, and the object that holds it."""
    if service := getattr(module, function or "handle", None):
        service(None, context)
        return service, None
    classes = _own_classes(module)
    if function or len(classes) != 1:
        raise manifest.no_service(module.__name__, function, len(classes))
    instance: Any = classes[0]()
    if hasattr(instance, "initialize"):
        instance.initialize(context)
    return instance.handle, instance


def _own_classes(module: ModuleType) -> list[Any]:
    """Return the classes that `module` itself defines and that have a `handle` method."""
    return [
        value
        for value in vars(module).values()
        if inspect.isclass(value)
        and value.__module__ == module.__name__
        and hasattr(value, "handle")
    ]
