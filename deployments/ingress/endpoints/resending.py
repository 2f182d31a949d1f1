"""Lets a request go to another model if its own is removed before the request begins."""

from ....handlers import Request, Response
from ....handlers.errors import Unavailable
from ...requests.exchange import Submit
from ...requests.senders import Sender, too_large


class ModelGone(Unavailable):
    """An endpoint's model does not exist, or was removed while the request waited for it."""


class Resendable:
    """A sender whose body can be read more than once."""

    def __init__(self, sender: Sender) -> None:
        self._sender, self._body = sender, None
        self.timeout_s = sender.timeout_s
        self.has_begun = False  # whether a model, such as a pipeline's first, has answered

    async def read_body(self, max_mb: float) -> bytes:
        if self._body is None:
            self._sender.timeout_s = self.timeout_s
            self._body = await self._sender.read_body(max_mb)
        elif len(self._body) > max_mb * 2**20:
            raise too_large(max_mb)
        return self._body

    async def exchange(self, request: Request, submit: Submit) -> Response:
        self._sender.timeout_s = self.timeout_s
        response = await self._sender.exchange(request, submit)
        self.has_begun, self._body = True, b""
        return response
