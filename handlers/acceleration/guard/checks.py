"""Restricts a fast path to the calls for which it is known to be exact."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._trace import is_tracing
from torch.nn.modules import module as every_module

from .. import memory, torch_compat
from ..suitability import OnDisabled, Unsuited
from . import overriding
from .spot_checks import SpotChecks
from .weights import WatchedWeights

TOLERANCE = 1e-4
# Tolerances as a fraction of the largest value, for models whose `precision` the user has set.
_RELATIVE_TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.1}

# `kernels` wraps some of transformers' layers.
_LIBRARIES = ("torch.", "transformers.", "kernels.")
# Settings of a model's config that its layers never read, or that saving it changes.
_UNREAD_SETTINGS = {
    "_name_or_path", "architectures", "dtype", "id2label", "label2id", "problem_type",
    "torch_dtype", "transformers_version", "pad_token_id", "eos_token_id", "bos_token_id",
    "use_cache",
}  # fmt: skip

_gradients_as_loaded = True


class Guard(SpotChecks):
    """Tells whether a fast path may serve a call, and turns it off once it cannot be trusted."""

    def __init__(self, module: nn.Module, on_disabled: OnDisabled) -> None:
        super().__init__(on_disabled)
        self._fingerprint = _Fingerprint(module)
        self._module, self._weights = module, None
        self.applies: Callable[[], bool] = lambda: True  # whether the fast path suits this call

    def watch(self, part: nn.Module) -> None:
        """Watches for writes to a part whose weights the fast path copies. Raises `Unsuited`."""
        try:
            self._weights = WatchedWeights([*part.parameters(), *part.buffers()])
        finally:
            self._fingerprint = _Fingerprint(self._module)

    def allows(self) -> bool:
        if self.is_off or not self._fingerprint.matches():
            return False
        if self._fingerprint.has_counted_writes or (self._weights and self._weights.are_written):
            self.turn_off("the script has changed its weights")
        return not self.is_off and self.applies()

    def skip_needless_eval(self) -> None:
        """Make `eval` a no-op if the model is already in evaluation mode.

        `SentenceTransformer.encode` calls `eval` each time, which would visit every layer.
        """
        module, stock = self._module, overriding.stock_method(self._module, "train")

        def train(mode: bool = True) -> nn.Module:
            is_idle = mode is False and not module.training and self._fingerprint.is_in_eval
            return module if is_idle else stock(mode)

        overriding.override(module, "train", train)

    def agrees(self, fast: Tensor, stock: Tensor) -> bool:
        self.release()
        if stock.is_floating_point():
            # Rounding grows with the size of the values in a layer.
            size = max(1, float(stock.nan_to_num().abs().max()))
            slack = _RELATIVE_TOLERANCE.get(stock.dtype, TOLERANCE) * size
            is_same = fast.shape == stock.shape and torch.allclose(fast, stock, 0, slack, True)
        else:
            is_same = torch.equal(fast, stock)
        return self.note(is_same)

    def release(self) -> None:
        if self._weights:
            self._weights.release()
            memory.trim()


class _Fingerprint:
    """Records the state and code of a module's layers, so that any later change shows."""

    def __init__(self, module: nn.Module) -> None:
        require_stock_layers(module)
        parts = list(module.modules())
        self._layers = parts[1:]
        held = attrgetter("_parameters", "_buffers", "_modules")
        self._dicts = [*map(vars, self._layers), *(each for part in parts for each in held(part))]
        self._copies = list(map(dict, self._dicts))
        self._classes = list(set(map(type, self._layers)))
        hooks = attrgetter("_forward_hooks", "_forward_pre_hooks")
        self._hooks = [each for layer in self._layers for each in hooks(layer)]
        self._config = vars(module.config)  # pyright: ignore[reportArgumentType]
        self._settings = {k: v for k, v in self._config.items() if k not in _UNREAD_SETTINGS}
        self._weights = [*module.parameters(), *module.buffers()]
        self._state, self._versions = self._read(), list(map(attrgetter("_version"), self._weights))

    def matches(self) -> bool:
        # This runs for every request, so all of its loops are in C.
        with suppress(RuntimeError):  # Comparing a tensor with its replacement raises this.
            return (
                self._dicts == self._copies
                and self._read() == self._state
                and self._settings.items() <= self._config.items()
                and not any(map(_has_user_hook, filter(None, self._hooks)))
                and not _has_global_hooks()
            )
        return False

    @property
    def is_in_eval(self) -> bool:
        with suppress(RuntimeError):
            return self._dicts == self._copies and not any(
                map(attrgetter("training"), self._layers)
            )
        return False

    @property
    def has_counted_writes(self) -> bool:
        return list(map(attrgetter("_version"), self._weights)) != self._versions

    def _read(self) -> list[Any]:
        return [
            *map(type, self._layers),
            *map(attrgetter("forward"), self._classes),
            *map(Tensor.data_ptr, self._weights),
            *map(Tensor.stride, self._weights),
        ]


def require_stock_layers(module: nn.Module) -> None:
    _, *layers = parts = list(module.modules())
    if not all(type(part).__module__.startswith(_LIBRARIES) for part in parts):
        raise Unsuited("it has layers that are not transformers' own")
    if not all(map(has_stock_forward, layers)):
        raise Unsuited("a layer's forward is replaced")
    if any(map(has_hooks, layers)) or _has_global_hooks():
        raise Unsuited("it has hooks on its layers")


def has_stock_forward(module: Any) -> bool:
    forward = type(module).forward
    # The function's globals show where it was defined. `wraps` would copy `__module__`.
    while overriding.is_dispatcher(forward):
        forward = forward.__wrapped__
    home = getattr(forward, "__globals__", {}).get("__name__", "")
    return home.startswith(_LIBRARIES) and "forward" not in vars(module)


def has_hooks(module: nn.Module) -> bool:
    return _has_user_hook(module._forward_hooks) or _has_user_hook(module._forward_pre_hooks)


def _has_global_hooks() -> bool:
    return bool(every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


def _has_user_hook(hooks: Mapping[int, Any]) -> bool:
    """Ignores the inactive hooks that transformers leaves after a call for hidden states."""
    homes = {getattr(hook, "__module__", "") for hook in hooks.values()}
    return bool(homes - {"transformers.utils.output_capturing"})


class Arguments:
    """Maps a call's arguments to the parameter names of the model's stock `forward`."""

    def __init__(self, model: nn.Module) -> None:
        parameters = inspect.signature(model.forward).parameters
        self.names = [name for name, each in parameters.items() if each.kind != each.VAR_KEYWORD]
        self._takes_any = len(self.names) < len(parameters)

    def by_name(self, values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """Returns no arguments for a call that the stock model would refuse."""
        given = {**dict(zip(self.names, values)), **named}
        is_known = self._takes_any or all(name in self.names for name in named)
        return given if is_known and len(given) == len(values) + len(named) else {}


def wants_usual_output(config: Any, options: Mapping[str, Any]) -> bool:
    """Whether a call with these options asks only for the last layer's output."""
    return (
        all(value is None or value is False for k, value in options.items() if k != "return_dict")
        and options.get("return_dict") is not False
        and config.return_dict
        and not vars(config).get("torchscript")  # In transformers 4, this asks for a tuple.
        and not (config.output_hidden_states or config.output_attentions)
    )


def is_plain_inference(device: torch.device) -> bool:
    return not (torch.is_grad_enabled() or torch_compat.is_autocasting(device) or is_tracing())


def remember_mode() -> None:
    """Records the gradient mode, since a script may turn gradients off once as it loads."""
    global _gradients_as_loaded
    _gradients_as_loaded = torch.is_grad_enabled()


@contextmanager
def pausable() -> Iterator[None]:
    """Resets torch's modes while a request waits, since other requests share its thread."""
    with torch.inference_mode(False), torch.set_grad_enabled(_gradients_as_loaded):
        yield


def require_same(fast: Tensor, stock: Tensor) -> None:
    difference = float((fast - stock).abs().max())
    looser = _RELATIVE_TOLERANCE.get(stock.dtype, 0) * float(stock.abs().max())
    if not difference <= max(TOLERANCE, looser):
        raise Unsuited(f"the fast path differed from it by {difference:.1e} on a probe")
