"""Encodes a handler's result as TorchServe does."""

from __future__ import annotations

import io
import sys
from typing import Any

from ...codecs import text


def is_tensor(result: Any) -> bool:
    return isinstance(result, getattr(sys.modules.get("torch"), "Tensor", ()))


def encoded(result: Any) -> bytes:
    if not is_tensor(result):
        return text.as_bytes(result)
    sys.modules["torch"].save(result, saved := io.BytesIO())
    return saved.getvalue()
