"""Fast paths that give the same answers, installed in place on the models that user code loads."""

from .preloading import preload
from .speedup import accelerate

__all__ = ["accelerate", "preload"]
