"""Responses whose body comes in chunks."""

from collections.abc import AsyncIterator

from ...handlers import RequestError, Response
from ...handlers.errors import TimedOut


class StreamBroken(Exception):
    """A response failed after its status was sent. Raising it cuts the connection."""

    def __init__(self, message: str, timed_out: bool) -> None:
        super().__init__(message)
        self.timed_out = timed_out


async def read_whole(response: Response, max_mb: float) -> Response:
    """Return the response, with any chunks read into its body."""
    if isinstance(response.chunks, AsyncIterator):
        body = bytearray(response.body)
        try:
            async for chunk in response.chunks:
                body += chunk
                if len(body) > max_mb * 2**20:
                    raise RequestError(f"The model's streamed answer passed {max_mb:g} MB.")
        except StreamBroken as broken:
            raise (TimedOut if broken.timed_out else RequestError)(str(broken)) from None
        response.body, response.chunks = bytes(body), None
    return response
