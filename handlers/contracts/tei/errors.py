"""TEI's errors. Each has a type, from which the release derives the status."""

from __future__ import annotations

from ...errors import BadRequest
from .release import Release


class Refusal(BadRequest):
    def __init__(self, release: Release, error_type: str, message: str) -> None:
        super().__init__(message, release.status(error_type))
        self.error_type = error_type


def invalid(release: Release, message: str, error_type: str = "Validation") -> Refusal:
    return Refusal(release, error_type, f"Input validation error: {message}")


def empty(release: Release, name: str) -> Refusal:
    """The error for an input that has no characters or token ids."""
    error_type = "Empty" if release.since(1, 8, 3) else "Validation"
    return invalid(release, f"`{name}` cannot be empty", error_type)


def backend(release: Release, message: str) -> Refusal:
    return Refusal(release, "Backend", f"Backend error: {message}")
