"""Validated settings, and the reading of other servers' settings into them."""

from .errors import ConfigError, LoadError
from .ingress import IngressArgs
from .model import Autoscaling, Batch, ModelArgs

__all__ = ["Autoscaling", "Batch", "ConfigError", "IngressArgs", "LoadError", "ModelArgs"]
