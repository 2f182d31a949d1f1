"""Binds a script's hooks once, at load, by their signatures."""

import inspect
from collections.abc import Callable
from typing import Any

from ...configs import LoadError
from ..errors import BadRequest, RequestError, summary

Hook = Callable[..., Any]

ARGUMENTS = {
    "pre_model_fn": ("model_dir",),
    "model_fn": ("model_dir",),
    "model_warmup_fn": ("model_dir", "model"),
    "input_fn": ("body", "content_type"),
    "predict_fn": ("data", "model"),
    "output_fn": ("prediction", "accept"),
    "transform_fn": ("model", "body", "content_type", "accept"),
}

# When decoding raises one of these, no other request would have fared better.
_NOT_THE_CALLERS = (
    RequestError, MemoryError, NameError, ImportError,
    FileNotFoundError, PermissionError, ConnectionError, TimeoutError,
)  # fmt: skip


def bind(name: str, hook: Any, context: object) -> Hook:
    """`hook` as a function of the contract's arguments alone, with the context filled in."""
    arguments = ARGUMENTS[name]
    if not callable(hook) or inspect.iscoroutinefunction(hook):
        raise LoadError(f"The script's {name} must be a plain function.")
    try:
        signature = inspect.signature(hook)
    except ValueError:  # A built-in has no signature, and takes no context.
        return hook
    keyword = _context_keyword(signature, len(arguments))
    if keyword and _accepts(signature, arguments, {keyword: context}):
        return lambda *values: hook(*values, **{keyword: context})
    if _accepts(signature, arguments, {}):
        return hook
    if _accepts(signature, (*arguments, context), {}):
        return lambda *values: hook(*values, context)
    raise LoadError(
        f"The script's {name}{signature} cannot be called. It must take "
        f"({', '.join(arguments)}), and may add `context`."
    )


def as_decoder(name: str, hook: Hook) -> Hook:
    """`hook`, with its failures put down to the request that it could not read."""

    def decode(*values: Any) -> Any:
        try:
            return hook(*values)
        except _NOT_THE_CALLERS:
            raise
        except Exception as error:
            raise stated(error) or BadRequest(
                f"{name} could not read the request: {summary(error)}"
            ) from error

    return decode


def stated(error: Exception) -> RequestError | None:
    """The status that a `PredictionException` of the `mms` or `ts` package asks for."""
    if any(cls.__name__ == "PredictionException" for cls in type(error).__mro__):
        return RequestError(
            str(getattr(error, "message", error)), getattr(error, "error_code", 500)
        )
    return None


def _context_keyword(signature: inspect.Signature, skipped: int) -> str | None:
    """An extra parameter with a default is the context only if its name says so."""
    for parameter in list(signature.parameters.values())[skipped:]:
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if named and parameter.name.lower().rpartition("_")[2] in ("context", "ctx"):
            if parameter.default in (None, parameter.empty):
                return parameter.name
    return None


def _accepts(signature: inspect.Signature, values: tuple[Any, ...], named: dict[str, Any]) -> bool:
    try:
        signature.bind(*values, **named)
    except TypeError:
        return False
    return True
