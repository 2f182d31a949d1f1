"""Reads a cortex.yaml of any generation into one shape."""

from .api import Api, Dialect, ModelSource
from .reading import api_names, read

__all__ = ["Api", "Dialect", "ModelSource", "api_names", "read"]
