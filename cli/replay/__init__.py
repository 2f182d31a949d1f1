"""`rehost replay`."""

from .command import run

__all__ = ["run"]
