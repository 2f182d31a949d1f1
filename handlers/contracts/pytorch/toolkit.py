"""A stand-in for the PyTorch toolkit's default handler, which scripts subclass or call."""

from __future__ import annotations

from typing import Any

import torch

from ....configs import LoadError
from ...codecs import arrays, media
from ..container.partial import modules
from ..sagemaker.toolkit import DefaultHandlerService, DefaultInferenceHandler, Transformer
from . import defaults

_DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


class DefaultPytorchInferenceHandler(DefaultInferenceHandler):
    VALID_CONTENT_TYPES = (media.JSON, media.NPY)

    def default_model_fn(self, model_dir: str, context: Any = None) -> Any:
        return defaults.load_torchscript(model_dir, _DEVICE)

    def default_input_fn(self, input_data: Any, content_type: str, context: Any = None) -> Any:
        tensor = defaults.as_tensor(arrays.decode(input_data, content_type, numeric=True), _DEVICE)
        return tensor.float() if media.essence(content_type) in (media.JSON, media.CSV) else tensor

    def default_predict_fn(self, data: Any, model: Any, context: Any = None) -> Any:
        return defaults.predict(data, model.to(_DEVICE).eval(), _DEVICE)

    def default_output_fn(self, prediction: Any, accept: str, context: Any = None) -> Any:
        body, chosen = super().default_output_fn(defaults.untensored(prediction), accept)
        return body.encode() if chosen == media.CSV else body


class HandlerService(DefaultHandlerService):
    def __init__(self) -> None:
        super().__init__(Transformer(DefaultPytorchInferenceHandler()))


_CONTENT = {
    "handler_service": {"HandlerService": HandlerService},
    "default_pytorch_inference_handler": {
        "DefaultPytorchInferenceHandler": DefaultPytorchInferenceHandler,
        "DEFAULT_MODEL_FILENAME": "model.pt",
        "ModelLoadError": LoadError,
    },
    # These modules only start the server. They are empty, so that a handler can still import them.
    **{name: {} for name in ("serving", "torchserve", "ts_environment", "ts_parameters")},
}
MODULES = modules("sagemaker_pytorch_serving_container", _CONTENT)
