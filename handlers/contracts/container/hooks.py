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

# These errors during decoding are not blamed on the request body, and pass through unchanged.
_NOT_CLIENT_ERRORS = (
    RequestError, MemoryError, NameError, ImportError,
    FileNotFoundError, PermissionError, ConnectionError, TimeoutError,
)  # fmt: skip
_MODELS_FAULT = re.compile(
    r"\Amodule '[\w.]+' has no attribute|\A`np\.|CUDA (error|failure|out of memory)"
)


def bind(name: str, hook: Any, context: object, by_any_name: bool = False) -> Hook:
    """Wrap `hook` to take only the standard arguments, passing the context if it accepts one."""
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


def as_decoder(name: str, hook: Hook, passing: tuple[type, ...] = _NOT_CLIENT_ERRORS) -> Hook:
    """Wrap a decoding hook so that its failures become a 400, unless they are the model's fault."""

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
    """Return a `predict_fn` whose concurrent calls are batched into one `predict_batch_fn` call."""
    # Retrying a failed batch in halves is on by default, because predict_batch_fn is rehost's own
    # hook and a script that defines it accepts retries.
    retry = batch.retry is not False

    def run(calls: list[tuple[Any, Any, Exchange]]) -> Any:
        items = [item for item, _, _ in calls]
        context.stand_for([exchange for _, _, exchange in calls])
        if retry and len(items) > 1:  # The hook may modify its items before it fails.
            items = copy.deepcopy(items)
        results = predict_batch(items, calls[0][1])
        if isinstance(results, (str, bytes, dict)) or not hasattr(results, "__len__"):
            raise Miscounted("predict_batch_fn must return a list with one result an item.")
        return results

    batched = BatchedCall(run, batch.max_size or DEFAULT_MAX_ROWS, retry=retry)
    return lambda item, model: batched((item, model, context.request_processor[0]))


def stated(error: Exception) -> RequestError | None:
    """Convert an `mms` or `ts` `PredictionException` to a `RequestError` with the same status."""
    if any(cls.__name__ == "PredictionException" for cls in type(error).__mro__):
        return RequestError(
            str(getattr(error, "message", error)), getattr(error, "error_code", 500)
        )
    return None
