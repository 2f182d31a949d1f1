"""Reads the shapes of SageMaker's API into settings. Nothing here calls AWS."""

from .translation import Bounds, Described, Resources, Unreadable, bounds, translate

__all__ = ["Bounds", "Described", "Resources", "Unreadable", "bounds", "translate"]
