"""Work that a request begins, and that goes on without it."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

# Not the loop's own few threads, which a slow store must not take from reading Serve's status.
_THREADS = ThreadPoolExecutor(32, thread_name_prefix="storage")
_running: set[asyncio.Task[Any]] = set()  # The loop holds its tasks only weakly.


def spawn(work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    # In an empty context, or Serve would cancel it along with the request that began it.
    task = asyncio.create_task(work, context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


async def blocking(work: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.wrap_future(_THREADS.submit(work, *arguments))
