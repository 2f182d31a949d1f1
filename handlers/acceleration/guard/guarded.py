"""Keeps a fast path to the calls for which it is known to be exact."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._trace import is_tracing
from torch.nn.modules import module as every_module

from .. import Unsuited, memory
from . import overriding
from .trust import Trust
from .weights import WatchedWeights

TOLERANCE = 1e-4
# Of the largest value, where the user has set `precision`.
_LOOSER = {torch.float16: 0.02, torch.bfloat16: 0.1}

_LIBRARIES = ("torch.", "transformers.", "kernels.")  # The last wraps some of transformers' layers.
# Settings of a model's config that its layers never read, or that saving it changes.
_IDLE_SETTINGS = {
    "_name_or_path", "architectures", "dtype", "id2label", "label2id", "problem_type",
    "transformers_version", "pad_token_id", "eos_token_id", "bos_token_id", "use_cache",
}  # fmt: skip

_gradients_as_loaded = True


class Guard(Trust):
    """Tells whether a fast path may serve a call, and turns it off once it cannot be trusted."""

    def __init__(self, module: nn.Module, on_off: Callable[[str], None]) -> None:
        super().__init__(on_off)
        self._is_unchanged = _Unchanged(module)
        self._module, self._weights = module, None
        self.applies: Callable[[], bool] = lambda: True  # to the current call

    def watch(self, part: nn.Module) -> None:
        """For a part whose weights the fast path copies. Raises `Unsuited`."""
        try:
            self._weights = WatchedWeights([*part.parameters(), *part.buffers()])
        finally:
            self._is_unchanged = _Unchanged(self._module)

    def allows(self) -> bool:
        if self.is_off or not self._is_unchanged():
            return False
        if self._is_unchanged.has_counted_writes or (self._weights and self._weights.are_written):
            self.turn_off("the script has changed its weights")
        return not self.is_off and self.applies()

    def skip_idle_eval(self) -> None:
        """`SentenceTransformer.encode` calls `eval` each time, which sets every layer's flag."""
        module, stock = self._module, overriding.stock_method(self._module, "train")

        def train(mode: bool = True) -> nn.Module:
            is_idle = mode is False and not module.training and self._is_unchanged.is_in_eval
            return module if is_idle else stock(mode)

        overriding.override(module, "train", train)

    def agrees(self, fast: Tensor, stock: Tensor) -> bool:
        self.release()
        if stock.is_floating_point():
            # Rounding grows with the size of the values in a layer.
            size = max(1, float(stock.nan_to_num().abs().max()))
            slack = _LOOSER.get(stock.dtype, TOLERANCE) * size
            is_same = fast.shape == stock.shape and torch.allclose(fast, stock, 0, slack, True)
        else:
            is_same = torch.equal(fast, stock)
        return self.note(is_same)

    def release(self) -> None:
        if self._weights:
            self._weights.release()
            memory.trim()


class _Unchanged:
    """Compares all that a module's layers hold and run with what they did at the start."""

    def __init__(self, module: nn.Module) -> None:
        parts = list(module.modules())
        if not all(type(part).__module__.startswith(_LIBRARIES) for part in parts):
            raise Unsuited("it has layers that are not transformers' own")
        self._layers = parts[1:]
        if not all(map(has_stock_forward, self._layers)):
            raise Unsuited("a layer's forward is replaced")
        held = attrgetter("_parameters", "_buffers", "_modules")
        self._dicts = [*map(vars, self._layers), *(each for part in parts for each in held(part))]
        self._copies = list(map(dict, self._dicts))
        self._classes = list(set(map(type, self._layers)))
        hooks = attrgetter("_forward_hooks", "_forward_pre_hooks")
        self._hooks = [each for layer in self._layers for each in hooks(layer)]
        self._config = vars(module.config)  # pyright: ignore[reportArgumentType]
        self._settings = {k: v for k, v in self._config.items() if k not in _IDLE_SETTINGS}
        self._weights = [*module.parameters(), *module.buffers()]
        self._state, self._versions = self._read(), list(map(attrgetter("_version"), self._weights))
        if not self():
            raise Unsuited("it has hooks on its layers")

    def __call__(self) -> bool:
        # It runs for every request, so its loops are all in C.
        with suppress(RuntimeError):  # From comparing a tensor with another in its place.
            return (
                self._dicts == self._copies
                and self._read() == self._state
                and self._settings.items() <= self._config.items()
                and not any(map(_has_a_watcher, filter(None, self._hooks)))
                and not (
                    every_module._global_forward_hooks or every_module._global_forward_pre_hooks
                )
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


def has_stock_forward(module: Any) -> bool:
    forward = type(module).forward
    # A function's own globals, since `wraps` copies the name of its module.
    while overriding.is_dispatcher(forward):
        forward = forward.__wrapped__
    home = getattr(forward, "__globals__", {}).get("__name__", "")
    return home.startswith(_LIBRARIES) and "forward" not in vars(module)


def is_watched(module: nn.Module) -> bool:
    return _has_a_watcher(module._forward_hooks) or _has_a_watcher(module._forward_pre_hooks)


def _has_a_watcher(hooks: Mapping[int, Any]) -> bool:
    """transformers leaves idle hooks of its own behind once hidden states were asked for."""
    homes = {getattr(hook, "__module__", "") for hook in hooks.values()}
    return bool(homes - {"transformers.utils.output_capturing"})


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
    looser = _LOOSER.get(stock.dtype, 0) * float(stock.abs().max())
    if not difference <= max(TOLERANCE, looser):
        raise Unsuited(f"the fast path differed from it by {difference:.1e} on a probe")
