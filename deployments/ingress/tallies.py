"""Counts the responses of canaries and of their serving revisions, and sends them to control."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ...handlers import RequestError, Response
from ..control.comparison import Tally
from ..requests.background import spawn

_EVERY_S = 1


class Tallies:
    def __init__(self, send: Callable[[list[Tally]], Awaitable[object]]) -> None:
        self._send = send
        self._unsent: dict[tuple[str, float], Tally] = {}

    async def counted(
        self,
        answer: Awaitable[Response],
        trial: str,
        percent: float,
        is_new: bool,
        unless: type[RequestError],
    ) -> Response:
        """Await a response and count it for its side of the trial, unless the caller leaves.

        An error of the type `unless` is not counted, since the request may still go elsewhere.
        """
        try:
            response = await answer
        except RequestError as error:
            if not isinstance(error, unless):
                self._add(trial, percent, is_new, error.status)
            raise
        self._add(trial, percent, is_new, response.status)
        return response

    def _add(self, trial: str, percent: float, is_new: bool, status: int) -> None:
        if not self._unsent:
            spawn(self._send_soon())
        if not (tally := self._unsent.get((trial, percent))):
            tally = self._unsent[trial, percent] = Tally(trial, percent)
        (tally.new if is_new else tally.old).add(status)

    async def _send_soon(self) -> None:
        await asyncio.sleep(_EVERY_S)
        tallies, self._unsent = list(self._unsent.values()), {}
        with suppress(Exception):  # Both sides' counts are lost together, which favours neither.
            await self._send(tallies)
