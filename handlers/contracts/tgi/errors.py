"""TGI's errors."""

from __future__ import annotations

from ...errors import BadRequest, as_request_error


class Refused(BadRequest):
    """An error that has one of TGI's `error_type`s."""

    def __init__(self, message: str, error_type: str, status: int = 422) -> None:
        super().__init__(message, status)
        self.error_type = error_type


class Unreadable(BadRequest):
    """A body that TGI's web framework rejects, with a plain-text error instead of JSON."""


def invalid(message: str) -> Refused:
    return Refused(f"Input validation error: {message}", "validation")


def as_tgi_error(error: BaseException) -> Refused:
    found = as_request_error(error)
    if isinstance(found, Refused):
        return found
    if isinstance(found, BadRequest):
        return invalid(found.message)
    if found.status < 500:
        return Refused(found.message, "route", found.status)
    return Refused(f"Request failed during generation: {found.message}", "generation", 424)
