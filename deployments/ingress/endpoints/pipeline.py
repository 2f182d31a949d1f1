"""Passes a request through a pipeline, in which each stage's reply is the next stage's input."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence

from ....handlers import Response
from ....handlers.errors import TimedOut
from ...requests.pending import PendingRequest
from ...requests.streams import read_whole

_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"
_BODY_HEADERS = ("content-type", "content-length", "content-encoding")


async def run(
    stages: Sequence[str],
    pending: PendingRequest,
    call_stage: Callable[[str], Awaitable[Response]],
    max_mb: float,
    limit_s: float,
) -> Response:
    """Return the last stage's reply, or the first reply that is not a success.

    `call_stage` sends `pending`, with the body and headers that it then has, to the named stage.
    """
    request, given = pending.request, pending.request.headers
    await pending.read_body(max_mb, limit_s)
    accept = {key: value for key, value in given.items() if key == "accept"}
    headers = {key: value for key, value in given.items() if key != "accept"}
    stage, response = stages[0], Response(b"")
    try:
        async with asyncio.timeout(limit_s):
            for number, stage in enumerate(stages, 1):
                is_last = number == len(stages)
                request.headers = headers | accept if is_last else headers
                response = await call_stage(stage)
                if is_last or response.status >= 300:
                    break
                headers = _next_stage_headers(headers, await read_whole(response, max_mb))
                request.body, response.body = response.body, b""
    except TimeoutError:
        raise TimedOut(
            f"The pipeline was still at {stage} after its timeout_s ({limit_s:g} s)."
        ) from None
    finally:
        request.headers = given  # The request may still go to another variant.
    return response


def _next_stage_headers(headers: Mapping[str, str], reply: Response) -> dict[str, str]:
    """The headers of the request that a stage's reply becomes."""
    kept = {key: value for key, value in headers.items() if key not in _BODY_HEADERS}
    replied = {key.lower(): value for key, value in reply.headers}
    replied["content-type"] = reply.content_type or ""
    return kept | {key: replied[key] for key in (*_BODY_HEADERS, _ATTRIBUTES) if replied.get(key)}
