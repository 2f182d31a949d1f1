"""Reads the shapes of SageMaker's API into settings. Nothing here calls AWS."""

from .capacity import Bounds, bounds
from .resources import Described, Resources, Unreadable
from .translation import translate

__all__ = ["Bounds", "Described", "Resources", "Unreadable", "bounds", "translate"]
