"""Stand-ins for the helpers of the MXNet toolkit that scripts import."""

from __future__ import annotations

from typing import Any

import mxnet

from ..container.partial import modules
from . import PACKAGE
from .checkpoint import read_shapes

mx: Any = mxnet


def get_default_context() -> Any:
    return mx.cpu()


def read_data_shapes(
    path: str, preferred_batch_size: int | None = 1
) -> tuple[list[str], list[Any]]:
    shapes = read_shapes(path, preferred_batch_size)
    return [name for name, _ in shapes], shapes


def parse_accept(accept: str) -> list[str]:
    return accept.replace(" ", "").split(",")


_UTILS = {each.__name__: each for each in (get_default_context, read_data_shapes, parse_accept)}
MODULES = modules(PACKAGE, {"utils": _UTILS})
