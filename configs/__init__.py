"""Validated settings, and the reading of other servers' settings into them."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .addresses import Address
from .errors import ConfigError, LoadError

if TYPE_CHECKING:
    from .ingress import IngressArgs
    from .model import Autoscaling, Batch, ModelArgs

__all__ = [
    "Address",
    "Autoscaling",
    "Batch",
    "ConfigError",
    "IngressArgs",
    "LoadError",
    "ModelArgs",
]


def __getattr__(name: str) -> Any:
    """Imports the settings on first use, since a worker needs the errors and has no pydantic."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".ingress" if name == "IngressArgs" else ".model", __name__), name)
