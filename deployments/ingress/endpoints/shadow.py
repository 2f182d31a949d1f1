"""Sends copies of answered requests to a shadow, and counts where it answers differently."""

import asyncio
import os
import pickle
import subprocess
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ....configs.endpoint import Shadow
from ....handlers import RequestError, Response
from ....handlers.comparing import Comparison
from ...requests.pending import PendingRequest
from ...requests.streams import read_whole
from .copies import MAX_BODY_MB, Copy
from .counts import Counts

# Beyond this limit copies are dropped, so a slow shadow cannot fill the ingress or its queue.
MAX_IN_FLIGHT = 64
_COMPARING = ThreadPoolExecutor(1, thread_name_prefix="shadow")
# Parsing holds the GIL, so replies above this size are compared in a separate process.
_LARGE_BYTES = 128 << 10
_COMPARE = """import pickle, sys
compare, *replies = pickle.load(sys.stdin.buffer)
sys.exit(bool(compare(*replies)))"""


class Shadower:
    def __init__(
        self,
        endpoint: str,
        settings: Shadow,
        call: Callable[[PendingRequest], Awaitable[Response]],
        slots: asyncio.Semaphore,
        counts: Counts,
    ) -> None:
        self.percent = settings.percent
        self._endpoint, self._call, self._counts = endpoint, call, counts
        self._slots = slots

    def skip(self) -> None:
        self._counts.result("shadow", self._endpoint, "skipped")

    async def consume(self, copy: Copy) -> None:
        if self._slots.locked():
            self.skip()
            return
        async with self._slots:
            self._counts.result("shadow", self._endpoint, await self._compared(copy))

    async def _compared(self, copy: Copy) -> str:
        pending, expected = PendingRequest(replace(copy.request)), copy.response
        try:
            found = await read_whole(await self._call(pending), MAX_BODY_MB)
        except RequestError as error:
            self._counts.report(self._endpoint, f"The shadow gave no answer: {error.message}")
            return "failed"
        finally:
            pending.abandon()
        if len(found.body) > MAX_BODY_MB * 2**20:
            return "different"
        differs = await asyncio.wrap_future(_COMPARING.submit(_differs, expected, found))
        return "different" if differs else "same"


def _differs(expected: Response, found: Response) -> bool:
    if max(len(expected.body), len(found.body)) <= _LARGE_BYTES or expected.body == found.body:
        return bool(Comparison()(expected, found))
    replies = [Response(each.body, each.content_type, each.status) for each in (expected, found)]
    given, env = (
        pickle.dumps([Comparison(), *replies]),
        os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    return subprocess.run([sys.executable, "-c", _COMPARE], input=given, env=env).returncode != 0
