"""Stores exactly one outcome for an asynchronous request, however often the store fails."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext

from ....handlers import RequestError, Response
from ....handlers.errors import summary
from ...requests.asynchronous import AsyncRequest
from ...requests.background import blocking
from .records import Records, Result, is_refusal

PAUSES_S = (0.5, 1, 2, 4, 8)
# The store refuses an answer this many times before its request is failed.
_MAX_REFUSALS = 3
# Limit concurrent retries, so that they leave storage threads for other requests.
_RETRIES_AT_ONCE = 4


def pauses() -> Iterator[float]:
    return itertools.chain(PAUSES_S, itertools.repeat(PAUSES_S[-1]))


class ResultWriter:
    def __init__(self, records: Records, report: Callable[[str], None]) -> None:
        self._records, self._report = records, report
        self._retrying = asyncio.Semaphore(_RETRIES_AT_ONCE)

    async def write(
        self, queued: AsyncRequest, response: Response, set_aside: Callable[[int], bool]
    ) -> Result:
        """Store the response, retrying until that succeeds or a failure is stored instead.

        `set_aside` frees the request's concurrency slot, if that many bytes fit in memory
        meanwhile.
        """
        refusals, pauses_s, retry_slot = 0, pauses(), nullcontext()
        while True:
            try:
                async with retry_slot:
                    return await self._store(queued, response)
            except Exception as error:
                refusals = refusals + 1 if is_refusal(error) else 0
                problem = f"The result of {queued.id} cannot be stored: {summary(error)}"
            self._report(problem)
            has_room, retry_slot = set_aside(len(queued.body) + len(response.body)), self._retrying
            if refusals >= _MAX_REFUSALS and response.status < 300:
                failure = Response.of_error(RequestError(problem), queued.id)
                try:
                    async with retry_slot:
                        return await self._store(queued, failure)
                except Exception:
                    # The failure could not be stored either. Keep retrying the response if it fits
                    # in memory.
                    response = response if has_room else failure
            await asyncio.sleep(next(pauses_s))

    async def _store(self, queued: AsyncRequest, response: Response) -> Result:
        records, has_failed = self._records, response.status >= 300
        # A write whose reply was lost may have succeeded. Do not store a second outcome.
        if (has_failed or queued.digest) and (stored := await blocking(records.result, queued)):
            return stored
        await blocking(records.announce, queued, response)
        await blocking(records.finish, queued, response)
        return "failed" if has_failed else "answered"
