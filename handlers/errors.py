"""Errors of one request. The type says whose fault it is."""

from __future__ import annotations

import json
import re

from ..configs import LoadError
from . import secrets


class RequestError(Exception):
    """A failure with a status, and a message that the caller may read."""

    status = 500
    kind = "InternalServerException"
    is_logged = False  # whether a model's or an endpoint's log has a line for it

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        if status is not None:
            self.status = status if 400 <= status <= 599 else 500
            if self.status < 500 and type(self) is RequestError:
                self.kind = BadRequest.kind


class BadRequest(RequestError):
    status = 400
    kind = "BadRequestException"


class UnsupportedContentType(BadRequest):
    status = 415


class NotAcceptable(BadRequest):
    status = 406


class TooLarge(BadRequest):
    status = 413


class NotFound(RequestError):
    status = 404
    kind = "ResourceNotFoundException"


class ModelNotFound(NotFound):
    kind = "ModelNotFoundException"


class MethodNotAllowed(RequestError):
    status = 405
    kind = "MethodNotAllowedException"


class Unavailable(RequestError):
    status = 503
    kind = "ServiceUnavailableException"


class Busy(Unavailable):
    """This replica did not take the request, and another might."""


class NotReady(Unavailable):
    kind = "ModelNotReadyException"


class Forbidden(RequestError):
    status = 403
    kind = "AccessDeniedException"


class Unauthorized(Forbidden):
    status = 401


class Conflict(RequestError):
    status = 409
    kind = "ConflictStatusException"


class TimedOut(RequestError):
    status = 504
    kind = "RequestTimeoutException"


class TooSlow(TimedOut):
    """It is the caller who took too long."""

    status = 408


class Unhealthy(Exception):
    """The worker can serve nothing more. The text completes "it ended because"."""


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # A script's own exception class may fail even at this.
        return ""


def summary(error: BaseException) -> str:
    """One line on an exception, short enough for a reply."""
    # Hide secrets first, since collapsing white space could make a secret unrecognisable.
    text = re.sub(r"\s+", " ", secrets.hidden(text_of(error))).strip()
    return f"{type(error).__name__}: {text[:600]}" if text else type(error).__name__


def reason(error: BaseException) -> str:
    """Why a model cannot be served."""
    return str(error) if isinstance(error, LoadError) else summary(error)


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    out_of_memory = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return RequestError(summary(error), 507 if out_of_memory else 500)


def server_error(error: RequestError, request_id: str) -> bytes:
    """Format an error as Multi Model Server does. The request's id goes into the message."""
    message = f"{error.message} (request {request_id})" if request_id else error.message
    body = {"code": error.status, "type": error.kind, "message": message}
    return json.dumps(body, indent=2).encode() + b"\n"
