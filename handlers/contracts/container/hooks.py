"""Binds a script's hooks once, at load, by their signatures."""

from __future__ import annotations

import copy
import inspect
import re
from typing import Any, Callable

from ...batching.scheduler import DEFAULT_MAX_ROWS, BatchedCall, Miscounted
from ...errors import BadRequest, RequestError, summary, text_of
from ...planning.archive import BatchOptions
from . import signatures
from .context import Context, Exchange

Hook = Callable[..., Any]

# When decoding raises one of these, no other request would have fared better.
_NOT_THE_CALLERS = (
    RequestError, MemoryError, NameError, ImportError,
    FileNotFoundError, PermissionError, ConnectionError, TimeoutError,
)  # fmt: skip
_MODELS_FAULT = re.compile(
    r"\Amodule '[\w.]+' has no attribute|\A`np\.|CUDA (error|failure|out of memory)"
)


def bind(name: str, hook: Any, context: object, by_any_name: bool = False) -> Hook:
    """`hook` as a function of the contract's arguments alone, with the context filled in."""
    if not callable(hook) or inspect.iscoroutinefunction(hook):
        raise signatures.not_plain(name)
    try:
        signature = inspect.signature(hook)
    except ValueError:  # A built-in has no signature, and takes no context.
        return hook
    place = signatures.context_place(name, signature, by_any_name)
    if isinstance(place, str):
        return lambda *values: hook(*values, **{place: context})
    return (lambda *values: hook(*values, context)) if place else hook


def as_decoder(name: str, hook: Hook, passing: tuple[type, ...] = _NOT_THE_CALLERS) -> Hook:
    """`hook`, with its failures put down to the request that it could not read."""

    def decode(*values: Any) -> Any:
        try:
            return hook(*values)
        except Exception as error:
            if isinstance(error, passing) or _MODELS_FAULT.search(text_of(error)):
                raise
            raise stated(error) or BadRequest(
                f"{name} could not read the request: {summary(error)}"
            ) from error

    return decode


def one_at_a_time(predict_batch: Hook, batch: BatchOptions, context: Context) -> Hook:
    """A `predict_fn` whose concurrent calls reach `predict_batch_fn` together."""
    # This hook is rehost's own, and a script that defines it accepts that a failed batch is halved.
    retry = batch.retry is not False

    def run(calls: list[tuple[Any, Any, Exchange]]) -> Any:
        items = [item for item, _, _ in calls]
        context.stand_for([exchange for _, _, exchange in calls])
        if retry and len(items) > 1:  # The hook may edit its items before it fails.
            items = copy.deepcopy(items)
        results = predict_batch(items, calls[0][1])
        if isinstance(results, (str, bytes, dict)) or not hasattr(results, "__len__"):
            raise Miscounted("predict_batch_fn must return a list with one result an item.")
        return results

    batched = BatchedCall(run, batch.max_size or DEFAULT_MAX_ROWS, retry=retry)
    return lambda item, model: batched((item, model, context.request_processor[0]))


def stated(error: Exception) -> RequestError | None:
    """The status that a `PredictionException` of the `mms` or `ts` package asks for."""
    if any(cls.__name__ == "PredictionException" for cls in type(error).__mro__):
        return RequestError(
            str(getattr(error, "message", error)), getattr(error, "error_code", 500)
        )
    return None
