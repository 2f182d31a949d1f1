"""Keeps a fast path to the calls for which it is known to be exact."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._trace import is_tracing

from . import Unsuited

TOLERANCE = 1e-4

_gradients_as_loaded = True


class Unchanged:
    """Tells whether a module is still as it was when its weights were copied."""

    def __init__(self, module: nn.Module) -> None:
        parts = list(module.modules())
        if any(
            not type(part).__module__.startswith(("torch.nn.", "transformers.")) for part in parts
        ):
            raise Unsuited("it has layers that are not transformers' own")
        self._layers = parts[1:]
        slots = [
            (held, name, member)
            for part in parts
            for held in (part._parameters, part._buffers, part._modules)
            for name, member in held.items()
        ]
        self._holders, self._names, self._members = zip(*slots, strict=True)
        self._weights = [each for each in self._members if isinstance(each, Tensor)]
        self._state = self._read()
        if not self():
            raise Unsuited("it has hooks on its layers")

    def __call__(self) -> bool:
        # It runs for every request, so its loops are all `map`s.
        layers = self._layers
        return (
            self._read() == self._state
            and all(map(is_, map(dict.get, self._holders, self._names), self._members))
            and not any(map(attrgetter("training"), layers))
            and not any(map(is_watched, filter(attrgetter("_forward_hooks"), layers)))
            and not any(map(is_watched, filter(attrgetter("_forward_pre_hooks"), layers)))
        )

    def _read(self) -> list[int]:
        return [*map(attrgetter("_version"), self._weights), *map(Tensor.data_ptr, self._weights)]


def is_watched(module: nn.Module) -> bool:
    """transformers leaves idle hooks of its own behind once hidden states were asked for."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(
        getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks
    )


def wants_usual_output(config: Any, options: Mapping[str, Any]) -> bool:
    """Whether a call with these arguments, its inputs aside, asks for the last layer alone."""
    return (
        all(value is None or value is False for k, value in options.items() if k != "return_dict")
        and options.get("return_dict") is not False
        and config.return_dict
        and not (config.output_hidden_states or config.output_attentions)
    )


def is_plain_inference(device: torch.device) -> bool:
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled(device.type) or is_tracing())


def remember_mode() -> None:
    """A script may turn gradients off once, as it loads, for all its requests."""
    global _gradients_as_loaded
    _gradients_as_loaded = torch.is_grad_enabled()


@contextmanager
def pausable() -> Iterator[None]:
    """torch's modes belong to the thread, so a request sets them aside while others run."""
    with torch.inference_mode(False), torch.set_grad_enabled(_gradients_as_loaded):
        yield


def require_same(fast: Tensor, stock: Tensor) -> None:
    difference = float((fast - stock).abs().max())
    if not difference <= TOLERANCE:
        raise Unsuited(f"the fast path differed from it by {difference:.1e} on a probe")
