"""TorchServe's `send_intermediate_predict_response`, by which a handler pushes parts of a reply."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from greenlet import getcurrent

from ...batching.greenlets import PaddedGreenlet
from ...interface import Response
from ..container.context import Context
from ..container.results import encoded


class _Handling(PaddedGreenlet):
    """Runs a handler, pausing it at each intermediate response until that response is sent."""


def run(handle: Callable[[], Response], context: Context) -> Response:
    handling = _Handling(handle)
    handling.gr_context = contextvars.copy_context()
    first = handling.switch()
    if isinstance(first, Response):
        return first

    def chunks(result: Any) -> Iterator[bytes]:
        while not isinstance(result, Response):
            yield result
            result = handling.switch()
        yield result.body

    return replace(context.latest[0].response(), chunks=chunks(first))


def send(
    ret: Sequence[Any], req_id_map: Mapping[int, str], message: str, code: int, context: Any = None
) -> None:
    current = getcurrent()
    for index, item in zip(req_id_map, ret):
        if isinstance(current, _Handling) and current.parent is not None:
            current.parent.switch(encoded(item))
        else:
            context.request_processor[index].sent_ahead.append(encoded(item))
