"""Runs background tasks that outlive a request, and blocking storage calls."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

# Storage has its own threads, so that a slow store cannot use up the event loop's few default
# threads, which read Serve's status.
_THREADS = ThreadPoolExecutor(32, thread_name_prefix="storage")
_running: set[asyncio.Task[Any]] = set()  # The loop holds its tasks only weakly.


def spawn(work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    # Use an empty context, or Serve would cancel the task with the request that started it.
    task = asyncio.create_task(work, context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


async def blocking(work: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.wrap_future(_THREADS.submit(work, *arguments))
