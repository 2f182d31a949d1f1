import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...configs import LoadError
from .. import fast, media, timing, usercode
from ..codecs import text
from ..contract import Archive, Placement
from ..errors import RequestError
from ..interface import Handler, Request, Response
from ..joining import SharedCall
from ..sagemaker import hooks
from ..sagemaker.context import Context
from ..sagemaker.request_data import request_data
from . import manifest

Service = Callable[[list[dict[str, Any]], Context], Any]


class ServiceHandler(Handler):
    def __init__(self, archive: Archive, placement: Placement) -> None:
        # Many handlers read data[0] alone, so both servers batch only when asked to.
        size = archive.args.batch.max_size or 1
        self.joins_requests = size > 1
        self.batching = (
            f"handle() gets up to {size} requests at once"
            if size > 1
            else "not batched: set batch.max_size if handle() takes several requests"
        )
        described = manifest.read(archive)
        described["model"].setdefault("modelName", placement.name)
        self._context = Context(archive, placement, described, size)
        self._context.model_yaml_config = manifest.yaml_config(archive)
        # SageMaker's images turn the server's own decoding off.
        self._raw = archive.args.raw_body
        if self._raw is None:
            self._raw = bool(archive.env.get("SAGEMAKER_HANDLER"))
        self._point = point = manifest.entry_point(archive)
        if point.file and "." not in point.module:
            module = usercode.import_file(point.file)
        else:
            module = importlib.import_module(point.module)
        self._service, owner = _start(module, point.function, self._context)
        self._speedup = fast.accelerate(getattr(owner, "__dict__", None), archive.args)
        self._shared = SharedCall(self._run, size)

    def handle(self, request: Request) -> Response:
        if self.joins_requests:
            timing.stage("decode")
            request_data(request, bool(self._raw))  # A malformed body must not cost a batch.
            timing.stage("model")
        return self._shared(request)

    def describe(self) -> dict[str, Any]:
        name = f"{self._point.module}:{self._point.function or 'handle'}"
        return {
            "hooks": {name: "script" if self._point.file else "default"},
            **self._speedup.describe(),
        }

    def _run(self, requests: list[Request]) -> list[Response]:
        exchanges = self._context.begin(requests)
        # Decoded afresh for each try, since a handler may change its data in place.
        data = [request_data(request, bool(self._raw)) for request in requests]
        try:
            results = self._service(data, self._context)
        except Exception as error:
            if stated := hooks.stated(error):
                raise stated from error
            raise
        if not isinstance(results, list) or len(results) != len(requests):
            found = f"{len(results)} items" if isinstance(results, list) else type(results).__name__
            raise RequestError(
                f"handle() must return a list with one item a request ({len(requests)}), "
                f"not {found}."
            )
        for exchange, result in zip(exchanges, results, strict=True):
            exchange.response.body = text.as_bytes(result)
            if not isinstance(result, str | bytes | bytearray):
                exchange.response.content_type = exchange.response.content_type or media.JSON
        return [exchange.response for exchange in exchanges]


def _start(module: ModuleType, function: str | None, context: Context) -> tuple[Service, object]:
    """Loads the model. Returns the function that serves it, and the object that holds it."""
    if service := getattr(module, function or "handle", None):
        service(None, context)
        return service, None
    classes = [
        value
        for value in vars(module).values()
        if inspect.isclass(value) and value.__module__ == module.__name__
    ]
    classes = [cls for cls in classes if hasattr(cls, "handle")]
    if function or len(classes) != 1:
        raise LoadError(
            f"{module.__name__} must define the function {function or 'handle'}(data, context), or "
            f"exactly one class with a handle method; it has {len(classes)}."
        )
    instance: Any = classes[0]()
    if hasattr(instance, "initialize"):
        instance.initialize(context)
    return instance.handle, instance
