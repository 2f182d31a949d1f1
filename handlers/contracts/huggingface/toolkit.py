"""Stand-ins for the Hugging Face toolkit, which cannot be installed beside numpy 2."""

from __future__ import annotations

import importlib.util
import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

from ....sources.compat import removeprefix
from ...codecs import media, text
from ..container import entry, hooks
from ..container.partial import Partial, modules
from ..sagemaker.toolkit import CONTENT_TYPES, Environment
from . import payloads, settings
from .defaults import build_pipeline

_STEPS = {
    "model_fn": "load",
    "input_fn": "preprocess",
    "predict_fn": "predict",
    "output_fn": "postprocess",
    "transform_fn": "transform_fn",
}


def _decode(content: Any, content_type: str = media.JSON) -> Any:
    return payloads.decode(content, content_type)


def _encode(content: Any, accept_type: str = media.JSON) -> str | bytes:
    return payloads.encode(content, accept_type)


def _get_pipeline(task: str, device: int, model_dir: Any, **options: Any) -> Any:
    trusted = options.pop("trust_remote_code", settings.trusts_remote_code(os.environ))
    device_name = f"cuda:{device}" if device >= 0 else "cpu"
    return build_pipeline(task, str(model_dir), device_name, trusted, **options)


def _is_gpu_available() -> bool:
    import torch

    return torch.cuda.is_available()


def _task_of(model_config_path: Any, architecture_index: int = 0) -> str:
    folder = Path(model_config_path).parent
    task = os.environ["HF_TASK"] = settings.implied_task(folder, architecture_index)
    return task


class HuggingFaceHandlerService(Partial):
    """The toolkit's service class, whose steps scripts call, override, or replace with hooks."""

    def __init__(self) -> None:
        self.initialized = self.attempted_init = False
        self.model = self.context = self.manifest = self.error = None
        self.model_dir, self.device, self.batch_size = os.getcwd(), -1, 1
        self.environment = Environment()

    def get_device(self) -> int:
        return 0 if _is_gpu_available() else -1

    def initialize(self, context: Any) -> None:
        self.attempted_init, self.context = True, context
        self.model_dir = context.system_properties["model_dir"]
        self.batch_size = context.system_properties["batch_size"]
        self.validate_and_initialize_user_module()
        self.device = self.get_device()
        self.model, self.initialized = self.load(self.model_dir), True

    def validate_and_initialize_user_module(self) -> None:
        name = self.environment.module_name
        defined = vars(importlib.import_module(name)) if importlib.util.find_spec(name) else {}
        entry.check_combination(defined, f"{name}.py")
        for hook in _STEPS.keys() & defined.keys():
            setattr(self, _STEPS[hook], hooks.bind(hook, defined[hook], self.context, True))

    def handle(self, data: Any, context: Any) -> list[Any]:
        if not self.initialized:
            self.initialize(context)
        results = []
        for index, item in enumerate(data or []):
            body, kind = item.get("body"), context.get_request_header(index, "content-type")
            accept = context.get_request_header(index, "accept")
            accept = media.JSON if accept in (None, "", "*/*") else accept
            body = text.decode(body) if kind in (media.JSON, media.CSV) else body
            results.append(self.transform_fn(self.model, body, kind, accept))
            context.set_response_content_type(index, media.label(accept, media.JSON))
        return results

    def load(self, model_dir: str, context: Any = None) -> Any:
        return _get_pipeline(settings.task(Path(model_dir), os.environ), self.device, model_dir)

    def preprocess(self, input_data: Any, content_type: str, context: Any = None) -> Any:
        return _decode(input_data, content_type)

    def predict(self, data: Any, model: Any, context: Any = None) -> Any:
        parameters = data.pop("parameters", None) or {}
        return model(data.pop("inputs", data), **parameters)

    def postprocess(self, prediction: Any, accept: str, context: Any = None) -> Any:
        return _encode(prediction, accept)

    def transform_fn(
        self, model: Any, input_data: Any, content_type: str, accept: str, context: Any = None
    ) -> Any:
        data = hooks.as_decoder("input_fn", self.preprocess)(input_data, content_type)
        return self.postprocess(self.predict(data, model), accept)


_VISION = {
    removeprefix(kind, "image/").upper().replace("-", "_"): kind for kind in payloads.IMAGE_FORMATS
}
_AUDIO = {
    "FLAC": "audio/x-flac",
    "MP3": "audio/mpeg",
    "WAV": "audio/wave",
    "OGG": "audio/ogg",
    "X_AUDIO": "audio/x-audio",
}
_CONTENT = {
    "content_types": {
        **CONTENT_TYPES,
        **_VISION,
        **_AUDIO,
        "VISION_TYPES": list(_VISION.values()),
        "AUDIO_TYPES": list(_AUDIO.values()),
    },
    "decoder_encoder": {
        "decode": _decode,
        "decode_json": _decode,
        "decode_csv": partial(_decode, content_type=media.CSV),
        "decode_image": partial(_decode, content_type="image/x-image"),
        "decode_audio": partial(_decode, content_type="audio/x-audio"),
        "encode": _encode,
        "encode_json": lambda content, accept_type=None: _encode(content),
        "encode_csv": lambda content, accept_type=None: _encode(content, media.CSV),
        "encode_image": lambda image, accept_type="image/png": _encode(image, accept_type),
    },
    "transformers_utils": {
        "get_pipeline": _get_pipeline,
        "_is_gpu_available": _is_gpu_available,
        "is_aws_neuron_available": lambda: False,
        "infer_task_from_model_architecture": _task_of,
        "HF_API_TOKEN": os.environ.get("HF_API_TOKEN"),
        "HF_MODEL_REVISION": os.environ.get("HF_MODEL_REVISION"),
        "TRUST_REMOTE_CODE": settings.trusts_remote_code(os.environ),
    },
    "handler_service": {"HuggingFaceHandlerService": HuggingFaceHandlerService},
}
MODULES = {
    **modules("sagemaker_huggingface_inference_toolkit", _CONTENT),
    # Inference Endpoints' own package, from which a handler.py often takes its logger.
    **modules(
        "huggingface_inference_toolkit", {"logging": {"logger": logging.getLogger("handler")}}
    ),
}
