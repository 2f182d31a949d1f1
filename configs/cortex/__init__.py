"""Reads a cortex.yaml of any generation into one shape."""

from .api import Api, ModelSource
from .reading import api_names, read
from .releases import Dialect

__all__ = ["Api", "Dialect", "ModelSource", "api_names", "read"]
