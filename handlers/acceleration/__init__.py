"""Faster ways to the same answers, applied in place to the models that user code loads."""

from .preloading import preload
from .speedup import accelerate

__all__ = ["accelerate", "preload"]
