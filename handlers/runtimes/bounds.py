"""Applies the codecs' size limits to a pipeline's images and audio.

A pipeline decodes them itself when they come as base64, an address or a file's bytes.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any

import numpy as np

from ..codecs import limits
from ..errors import BadRequest, TooLarge

# The pipelines that are answering now. At other times the hooks below change nothing.
_answering: list[Any] = []


@contextmanager
def applied(pipeline: Any, inputs: Any) -> Iterator[None]:
    for kind in type(pipeline).__mro__:
        _hook(kind.__module__)
    _answering.append(pipeline)
    try:
        if hasattr(inputs, "getpixel"):
            _require_size(inputs)
        yield
    except ValueError as error:  # transformers wraps whatever opening an image raises.
        if isinstance(error.__context__, TooLarge):
            raise error.__context__ from None
        raise
    finally:
        _answering.remove(pipeline)


@lru_cache(None)
def _hook(module_name: str) -> None:
    module: Any = sys.modules.get(module_name)
    if hasattr(module, "load_image"):
        from PIL import Image

        Image.open = _checking(Image.open)
    if stock := getattr(module, "ffmpeg_read", None):
        module.ffmpeg_read = lambda *given: (_read_audio if _answering else stock)(*given)


def _checking(stock: Any) -> Any:
    from PIL import Image

    @wraps(stock)
    def open_image(*values: Any, **named: Any) -> Any:
        try:
            image = stock(*values, **named)  # It reads only the header.
        except Image.DecompressionBombError:
            if _answering:
                limits.require(sys.maxsize, limits.MAX_PIXELS, "pixels")
            raise
        if _answering:
            _require_size(image)
        return image

    return open_image


def _require_size(image: Any) -> None:
    limits.require(image.width * image.height, limits.MAX_PIXELS, "pixels")
    pipeline = _answering[-1]
    processor = getattr(pipeline, "image_processor", None)
    size: Any = getattr(processor or getattr(pipeline, "feature_extractor", None), "size", None)
    sizes = {"shortest_edge": size} if isinstance(size, int) else size
    if hasattr(sizes, "get") and sizes.get("shortest_edge") and not sizes.get("longest_edge"):
        scaled = sizes["shortest_edge"] ** 2 * max(image.size) // min(image.size)
        if scaled > limits.MAX_PIXELS:
            raise TooLarge(
                f"The image of {image.width} x {image.height} is so thin that the model would "
                f"scale it past the limit of {limits.MAX_PIXELS:,} pixels. Crop it."
            )


def _read_audio(content: bytes, rate: int) -> np.ndarray:
    """Decode audio as transformers does, but stop ffmpeg just past the limit."""
    seconds = str(limits.MAX_SAMPLES // rate + 1)
    output = ["-t", seconds, "-ac", "1", "-ar", str(rate), "-f", "f32le", "pipe:1"]
    # A playlist in place of the audio must not make ffmpeg open what it lists.
    source = ["-protocol_whitelist", "pipe", "-i", "pipe:0"]
    command = ["ffmpeg", "-loglevel", "quiet", *source, *output]
    decoded = subprocess.run(command, input=content, stdout=subprocess.PIPE).stdout
    samples = np.frombuffer(decoded, np.float32)
    limits.require(len(samples), limits.MAX_SAMPLES, "samples")
    if not len(samples):
        raise BadRequest("The audio is empty, damaged, or in a format that ffmpeg does not read.")
    return samples
