"""Keeps transformers from opening a file or a URL that a caller names, outside `allow_inputs`.

Only a pipeline knows which of its inputs is an image and which is text, so the guards are on the
functions that load, under any contract. A name that is not in the request is the script's own, and
is left alone.
"""

from __future__ import annotations

import csv
import inspect
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial, wraps
from types import ModuleType
from typing import Any
from urllib.parse import unquote_plus

import numpy as np

from ...codecs import arrays, media, text
from ...errors import BadRequest, RequestError
from ...interface import Request
from ...worker import imports, in_flight
from .allowed import Allowed, refusal

_BASE64 = re.compile(r"(data:[^,]*,)?[\w+/=\s-]*", re.ASCII)
# Parameters that can name a file or a code repository, each with a pattern for its safe values.
_PARAMETERS = {
    "custom_generate": "",
    "trust_remote_code": "",
    "font": "",
    "masks_path": "",
    "voice_preset": "",
    "lang": r"[\w+-]*",
    "tesseract_config": r"( *(--(psm|oem|dpi) \d+|-l \w+(\+\w+)*))* *",
}


def guard() -> None:
    for module, functions in _LOADERS.items():
        imports.after_import(f"transformers.{module}", partial(_guard_module, functions))


def _sent_texts(request: Request) -> Iterator[str]:
    """Yield the request's strings. It is decoded again, as a script may have changed its copy."""
    body, kind = request.body.decode(errors="replace"), media.essence(request.content_type)
    yield from (body, unquote_plus(request.query))
    with suppress(RequestError, csv.Error):
        if kind == media.FORM:
            yield unquote_plus(body)
        if kind == media.CSV:
            yield from _texts(
                list(csv.reader(io.StringIO(text.decode(request.body, request.content_type))))
            )
        elif kind == media.NPY:
            yield from _texts(arrays.from_npy(request.body))
        elif kind == media.PARQUET:
            yield from _texts(_parquet_columns(request.body))
        else:
            yield from _texts(text.read_json(request.body, request.content_type))


def _parquet_columns(body: bytes) -> Mapping[str, Any]:
    """MLflow reads Parquet, whose compression hides a name from a search of the body."""
    with suppress(ImportError, ValueError, OSError):  # The model cannot have read it either.
        from pyarrow import parquet

        return parquet.read_table(io.BytesIO(body)).to_pydict()
    return {}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, (str, bytes)):
        yield os.fsdecode(value)
    elif isinstance(value, np.ndarray):
        yield from _texts(value.tolist())
    elif isinstance(value, (list, tuple, dict)):
        for each in value.items() if isinstance(value, dict) else value:
            yield from _texts(each)


def _rules_for(value: Any) -> Allowed | None:
    """Return the `allow_inputs` rules if the value is a string that a caller sent, or else None."""
    requests = list(in_flight.requests.values()) if isinstance(value, str) else []
    # The raw bodies come first, which usually spares decoding any.
    is_sent = any(value.encode(errors="replace") in request.body for request in requests) or any(
        value in each for request in requests for each in _sent_texts(request)
    )
    return Allowed(in_flight.options) if is_sent and in_flight.options else None


# Each guard below takes the original loading function, and the value that was passed to it.


def _as_file(load: Callable[[Any], Any], given: Any) -> Any:
    def local(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(local, value))
        allowed = _rules_for(value)
        return files.enter_context(allowed.file(value)) if allowed else value

    with ExitStack() as files:
        return load(local(given))


def _as_file_or_base64(load: Callable[[Any], Any], given: Any) -> Any:
    if not (allowed := _rules_for(given)):
        return load(given)
    if os.path.lexists(given) or not _BASE64.fullmatch(given):
        with allowed.file(given) as path:
            return load(path)
    try:
        return load(given)
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        if isinstance(error.__context__, RequestError):  # A limit, which transformers has wrapped.
            raise error.__context__ from None
        raise refusal(given) from None


def _as_bytes(load: Callable[[Any], Any], given: Any) -> Any:
    allowed = _rules_for(given)
    return load(allowed.content(given) if allowed else given)


def _as_image(load: Callable[[Any], Any], given: Any) -> Any:
    """Guard `fetch_images`, which takes only URLs in releases that do not call `load_image`."""
    if not (allowed := _rules_for(given)) or hasattr(
        sys.modules.get("transformers.image_processing_base"), "load_image"
    ):
        return load(given)
    from PIL import Image

    return Image.open(io.BytesIO(allowed.content(given)))


def _check_parameters(pipeline: Any, parameters: Mapping[str, Any]) -> None:
    for key, value in parameters.items():
        if isinstance(value, Mapping):
            _check_parameters(pipeline, value)
        if key not in _PARAMETERS or not value or re.fullmatch(_PARAMETERS[key], str(value)):
            continue
        voices = getattr(getattr(pipeline, "processor", None), "speaker_embeddings", None) or ()
        if key == "voice_preset" and (isinstance(value, Mapping) or str(value) in voices):
            continue
        if _rules_for(value if isinstance(value, str) else key):
            raise BadRequest(
                f"The parameter {key} would make the model read a file or fetch code. A caller may "
                "name only an image, a sound or a video, under the model's `allow_inputs`."
            )


def _guarding_parameters(stock: Any) -> Any:
    def call(self: Any, *values: Any, **parameters: Any) -> Any:
        _check_parameters(self, parameters)
        return stock(self, *values, **parameters)

    return call


def _guarding(check: Callable[[Callable[[Any], Any], Any], Any]) -> Callable[[Any], Any]:
    """Makes a wrapper that applies `check` to a function's first argument other than `self`."""

    def wrap(stock: Any) -> Any:
        signature = inspect.signature(stock)
        name = next(each for each in signature.parameters if each != "self")

        def call(*values: Any, **named: Any) -> Any:
            bound = signature.bind(*values, **named)

            def load(value: Any) -> Any:
                bound.arguments[name] = value
                return stock(*bound.args, **bound.kwargs)

            return check(load, bound.arguments.get(name))

        return call

    return wrap


_FILE, _DATA, _BYTES, _IMAGE = map(_guarding, (_as_file, _as_file_or_base64, _as_bytes, _as_image))
# Each function that loads by name, in any release from 4.6 on. None has them all.
_LOADERS: dict[str, dict[str, Callable[[Any], Any]]] = {
    "image_utils": {"load_image": _DATA, "load_image_as_tensor": _DATA, "load_video": _FILE},
    "video_utils": {"load_video": _FILE},
    "audio_utils": dict.fromkeys(
        ("load_audio", "load_audio_as", "load_audio_librosa", "load_audio_torchcodec"), _DATA
    ),
    "image_processing_base": {"ImageProcessingMixin.fetch_images": _IMAGE},
    "image_processing_utils": {"ImageProcessingMixin.fetch_images": _IMAGE},
    "processing_utils": {"OmniModalProcessorMixin._resolve_audio_from_video": _FILE},
    "pipelines.base": {"Pipeline.__call__": _guarding_parameters},
    "pipelines.audio_classification": {"AudioClassificationPipeline.preprocess": _BYTES},
    "pipelines.automatic_speech_recognition": {
        "AutomaticSpeechRecognitionPipeline.__call__": _BYTES,
        "AutomaticSpeechRecognitionPipeline.preprocess": _BYTES,
    },
    "pipelines.zero_shot_audio_classification": {
        "ZeroShotAudioClassificationPipeline.preprocess": _BYTES
    },
    "pipelines.video_classification": {"VideoClassificationPipeline.preprocess": _FILE},
    "pipelines.image_classification": {"ImageClassificationPipeline.load_image": _FILE},
    "pipelines.image_segmentation": {"ImageSegmentationPipeline.load_image": _FILE},
    "pipelines.object_detection": {"ObjectDetectionPipeline.load_image": _FILE},
}


def _guard_module(functions: Mapping[str, Callable[[Any], Any]], module: ModuleType) -> None:
    for path, wrap in functions.items():
        class_name, _, name = path.rpartition(".")
        owner = vars(module).get(class_name) if class_name else module
        stock = getattr(owner, name) if owner and name in vars(owner) else None
        if stock is None or hasattr(stock, "is_guarded"):
            continue
        guarded: Any = wraps(stock)(wrap(stock))
        guarded.is_guarded = True
        is_static = isinstance(vars(owner)[name], staticmethod)
        setattr(owner, name, staticmethod(guarded) if is_static else guarded)
        # Modules that were imported earlier hold their own reference to the function.
        for other, loaded in [] if class_name else list(sys.modules.items()):
            if "transformers" in other and getattr(loaded, "__dict__", {}).get(name) is stock:
                setattr(loaded, name, guarded)
