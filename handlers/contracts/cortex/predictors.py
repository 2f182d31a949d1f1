"""Builds a `Predictor` from user code written for any Cortex release."""

from __future__ import annotations

import copy
import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ....configs import LoadError
from ....configs.cortex import Api
from ...planning.archive import Archive
from ...worker import usercode
from ...worker.placement import Placement
from . import clients
from .signatures import Method, declared, positional_count
from .storage import Storage
from .tracking import MetricsClient

REQUEST = ("payload", "query_params", "headers")
_CLASSES = {
    "python": "PythonPredictor",
    "onnx": "ONNXPredictor",
    "tensorflow": "TensorFlowPredictor",
}
_VERBS = ("POST", "GET", "PUT", "PATCH", "DELETE")


@dataclass
class Predictor:
    methods: Mapping[str, Method]  # by HTTP verb; a batch API has POST only
    client: clients.Client | None = None
    post_predict: Method | None = None
    on_job_complete: Callable[[], Any] | None = None
    returns_callbacks: bool = False
    owner: object = None  # the object that holds the user's models
    module: Any = None  # the user's module, whose globals may hold more models
    hooks: tuple[str, ...] = ()

    def holding_models(self) -> AbstractContextManager[None]:
        return self.client.holding() if self.client else nullcontext()


def build(api: Api, archive: Archive, placement: Placement, models_folder: Path) -> Predictor:
    logging.getLogger("cortex").setLevel(getattr(logging, api.log_level.upper(), logging.INFO))
    usercode.lead_import_path(archive.root / api.python_path)
    os.environ["CORTEX_PROJECT_DIR"] = str(archive.root)
    sys.path.append(str(archive.root))
    storage = Storage.of(archive, is_live=api.dialect.reloads)
    config = _merged(api.config, (placement.job or {}).get("config") or {})
    client = None
    if api.has_models and api.style != "functions":
        client = _client(api, storage, archive, placement, models_folder)
    try:
        module = (
            usercode.import_file(archive.root / api.code, "cortex_predictor") if api.code else None
        )
        if api.style == "functions":
            predictor = _from_functions(api, module, config, storage, models_folder)
        elif api.style == "request_handler":
            predictor = _from_request_handler(api, module, config, client)
        else:
            predictor = _from_class(api, module, config, client, placement)
    except BaseException:
        if client:
            client.close()
        raise
    predictor.module = module
    return predictor


def _client(
    api: Api, storage: Storage, archive: Archive, placement: Placement, folder: Path
) -> clients.Client:
    if api.runtime == "python":
        return clients.PythonClient(api, storage, archive, placement, folder)
    if api.runtime == "onnx":
        from ...runtimes.onnx_sessions import use_device
        from .onnx_client import OnnxClient as Runtime
    else:
        from ...runtimes.saved_model import use_device
        from .tensorflow_client import TensorFlowClient as Runtime
    # Select the device now, because a cached model is not loaded until its first request.
    use_device(placement)
    client = Runtime(api, storage, archive, placement, folder)
    client.preload()
    return client


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = copy.deepcopy(dict(base))
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both else copy.deepcopy(value)
    return merged


def _from_class(
    api: Api, module: Any, config: dict[str, Any], client: Any, placement: Placement
) -> Predictor:
    is_handler = api.style == "handler"
    class_name = "Handler" if is_handler else _CLASSES[api.runtime]
    cls: Any = getattr(module, class_name, None)
    if not isinstance(cls, type):
        raise LoadError(f"error in {api.code}: {class_name} class is not defined")

    def method(
        name: str, required: tuple[str, ...] = (), optional: tuple[str, ...] = ()
    ) -> frozenset[str]:
        if not hasattr(cls, name) or getattr(cls, name) is object.__init__:
            raise LoadError(
                f'error in {api.code}: {class_name}: required method "{name}" is not defined'
            )
        return declared(getattr(cls, name), f"{api.code}: {class_name}.{name}", required, optional)

    if not is_handler:
        verbs = {"POST": "predict"}
    elif api.is_batch or api.is_async:
        verbs = {"POST": "handle_batch" if api.is_batch else "handle_async"}
    else:
        verbs = {
            verb: f"handle_{verb.lower()}"
            for verb in _VERBS
            if hasattr(cls, f"handle_{verb.lower()}")
        }
    declared_arguments = {
        name: method(name, (), (*REQUEST, "request_id" if api.is_async else "batch_id"))
        for name in (verbs or {"POST": "handle_post"}).values()
    }
    optional = {"post_predict": ("response", *REQUEST), "on_job_complete": ()}
    for name, arguments in optional.items():
        if hasattr(cls, name):
            declared_arguments[name] = method(name, (), arguments)

    offered = {
        "config": config,
        "job_spec": placement.job,
        "metrics_client": MetricsClient(placement.metrics),
    }
    required = ("config",)
    if client and api.runtime == "python":
        declared_arguments["load_model"] = method("load_model", ("model_path",))
        offered.update(python_client=client, model_client=client)
        required += () if is_handler else ("python_client",)
    elif client:
        offered[f"{api.runtime}_client"] = client
        required += (f"{api.runtime}_client",)
    wanted = method("__init__", required, tuple(name for name in offered if name not in required))

    # Call __new__ and __init__ separately, so that the client has `load_model` by the time the
    # constructor asks it for a model.
    instance: Any = cls.__new__(cls)  # pyright: ignore[reportCallIssue]
    if "load_model" in declared_arguments:
        client.set_load_method(instance.load_model)
    instance.__init__(**{name: offered[name] for name in wanted})
    bound = {
        name: Method(getattr(instance, name), names) for name, names in declared_arguments.items()
    }
    return Predictor(
        methods={verb: bound[name] for verb, name in verbs.items()},
        client=client,
        post_predict=None if is_handler else bound.get("post_predict"),
        on_job_complete=bound.get("on_job_complete"),
        returns_callbacks=is_handler,
        owner=instance,
        hooks=tuple(f"{class_name}.{name}" for name in declared_arguments),
    )


def _from_functions(
    api: Api, module: Any, config: dict[str, Any], storage: Storage, folder: Path
) -> Predictor:
    if not hasattr(module, "predict"):
        raise LoadError(f'error in {api.code}: required function "predict" is not defined')
    positional_count(module.predict, f"{api.code}: predict", ("sample", "metadata"))
    if hasattr(module, "init"):
        positional_count(module.init, f"{api.code}: init", ("model_path", "metadata"))
        model_path = str(storage.copy(api.models[0].path, folder)) if api.models else None
        module.init(model_path, config)
    method = Method(lambda payload: module.predict(payload, config), frozenset({"payload"}))
    return Predictor({"POST": method}, owner=module, hooks=_defined(module, "init", "predict"))


def _from_request_handler(
    api: Api, module: ModuleType | None, config: dict[str, Any], client: Any
) -> Predictor:
    def step(name: str, first: str, signature: Any) -> Callable[[Any], Any]:
        function = getattr(module, name, None)
        if function is None:
            return lambda value: value
        # Up to Cortex 0.9, the second argument is named `metadata` but receives the signature.
        count = positional_count(
            function, f"{api.code}: {name}", (first, "signature", "metadata"), (first, "metadata")
        )
        return lambda value: function(*(value, signature, config)[:count])

    inputs, outputs = client.handler_signatures()
    before, after = (
        step("pre_inference", "sample", inputs),
        step("post_inference", "prediction", outputs),
    )
    method = Method(lambda payload: after(client.predict(before(payload))), frozenset({"payload"}))
    return Predictor(
        {"POST": method}, client, hooks=_defined(module, "pre_inference", "post_inference")
    )


def _defined(module: Any, *names: str) -> tuple[str, ...]:
    return tuple(name for name in names if hasattr(module, name))
