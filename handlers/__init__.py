"""The contracts that rehost serves, behind one interface. Nothing here imports Ray."""

from .errors import RequestError
from .interface import Handler, Request, Response

__all__ = ["Handler", "Request", "RequestError", "Response"]
