"""The two application builders that a Serve config names."""

from .builders import ingress, model

__all__ = ["ingress", "model"]
