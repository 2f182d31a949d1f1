"""Batches generation on transformers 4, which has no continuous batching, on a CPU.

Each request runs the stock `generate`, with its own cache, and pauses at every linear layer. The
layer then multiplies the rows of all waiting texts at once, so its weights are read only once.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor

from ...batching import scheduler
from ..guard import checks, overriding
from ..suitability import OnDisabled, Unsuited
from ..torch_compat import is_autocasting
from . import calls, products, stepping

_MAX_TEXTS = 16
# A prompt with more tokens than this is a large enough product by itself.
_MAX_SHARED_ROWS = 32
_SHAREABLE = calls.FOR_ONE_SEQUENCE | {
    "input_ids", "attention_mask", "generation_config", "do_sample", "num_beams",
}  # fmt: skip
# With any of these settings, `generate` does more than append the best token or a drawn one.
_OTHER_SEARCHES = (
    "assistant_early_exit", "cache_implementation", "constraints", "dola_layers", "force_words_ids",
    "guidance_scale", "max_time", "penalty_alpha", "prompt_lookup_num_tokens",
    "return_dict_in_generate", "token_healing",
)  # fmt: skip
_COUNTS = ("num_beams", "num_beam_groups", "num_return_sequences")

# Set while a request shares its products: a function for each layer to call before it multiplies.
_before_product: ContextVar[Callable[[], None] | None] = ContextVar("before_product", default=None)


class _NearTie(Exception):
    """Two tokens scored so closely that the batch's rounding may have decided between them."""


def install(model: Any, max_rows: int | None, on_disabled: OnDisabled) -> tuple[str, str]:
    calls.require_stock_generate(model)
    if getattr(model.config, "rope_scaling", None):
        raise Unsuited("its positions may depend on the longest text that it reads")
    linear = products.linear_layers(model)
    if any(
        type(each).__name__ == "Linear" and type(each) is not torch.nn.Linear for each in linear
    ):
        raise Unsuited("it is quantized, so a row's product may depend on the other rows")
    texts = max_rows or _MAX_TEXTS
    head = model.get_output_embeddings()
    layers = [_SharedLayer(layer, texts, is_head=layer is head) for layer in linear]
    guard = checks.Guard(model, on_disabled)
    quicker = products.install(model, guard)
    _multiply_with(quicker, layers)
    try:
        _probe(model)
    except Exception:
        _multiply_with(None, layers)  # The layers stay in place, and would keep the copy alive.
        raise
    guard.release()
    overriding.override(model, "generate", _Generate(model, texts, guard))
    note = "shared products" + (", on ONNX Runtime" if quicker else "")
    return note, f"batched: up to {texts} texts share each layer's product"


class _SharedLayer:
    """Replaces the call of a linear layer. TorchScript could not compile a replaced `forward`."""

    def __init__(self, layer: Any, texts: int, is_head: bool) -> None:
        self._is_head = is_head
        self._layer, self._stock = layer, overriding.stock_method(layer, "__call__")
        self._batched = scheduler.BatchedCall(self._together, texts)
        self.products: products.Products | None = None
        overriding.override(layer, "__call__", self)

    def __call__(self, *values: Any, **named: Any) -> Tensor:
        if not (before_product := _before_product.get()):
            return self._stock(*values, **named)
        before_product()
        (given,) = values
        if self._is_head:  # `generate` reads only the last token's scores.
            given = given[:, -1:]
        if given.shape[:-1].numel() > _MAX_SHARED_ROWS:
            return self._product(given)
        with checks.pausable():
            return self._batched(given)

    @torch.no_grad()
    def _together(self, inputs: list[Tensor]) -> list[Tensor]:
        parts = [each.reshape(-1, each.shape[-1]) for each in inputs]
        pieces = self._product(torch.cat(parts)).split([len(each) for each in parts])
        # Each piece is copied, or one text's cache would keep the whole batch's product alive.
        return [piece.reshape(*each.shape[:-1], -1).clone() for piece, each in zip(pieces, inputs)]

    def _product(self, rows: Tensor) -> Tensor:
        layer = self._layer
        if self.products:
            return self.products(rows, layer.weight, layer.bias)
        return layer.forward(rows)


def _multiply_with(quicker: products.Products | None, layers: list[_SharedLayer]) -> None:
    for layer in layers:
        layer.products = quicker


def _sharing(function: Callable[[], Any], before_product: Callable[[], None]) -> Any:
    earlier = _before_product.set(before_product)
    try:
        return function()
    finally:
        _before_product.reset(earlier)


def _probe(model: Any) -> None:
    @torch.no_grad()
    def scores(length: int) -> Tensor:
        return model(torch.arange(5, 5 + length)[None])[0][:, -1]

    lengths = 1, 9
    with checks.pausable():
        shared = scheduler.map_batched(
            lambda length: _sharing(partial(scores, length), lambda: None), lengths
        )
    for found, length in zip(shared, lengths):
        calls.require_same_scores(found, scores(length), torch.float32)


class _Generate:
    def __init__(self, model: Any, texts: int, guard: checks.Guard) -> None:
        self._model, self._guard = model, guard
        self._stock = overriding.stock_method(model, "generate")
        # Texts wait here before each token, so that a new one starts its layers with the others.
        self._next_step = scheduler.turns(texts)

    def __call__(self, *values: Any, **named: Any) -> Any:
        samples = None
        with suppress(Exception):  # The stock call below raises what is wrong with the arguments.
            samples = self._samples(values, named) if scheduler.can_pause() else None
        # In a script, other requests' draws would change what follows its `set_seed`.
        if samples is None or (samples and not stepping.draws_unseeded.get()):
            if stepping.between_tokens not in (named.get("stopping_criteria") or ()):
                scheduler.never_pause_again()  # Some searches keep their cache on the model.
            return self._stock(*values, **named)
        return self._generate_shared(values, named, is_greedy=not samples)

    def _generate_shared(
        self, values: tuple[Any, ...], named: dict[str, Any], is_greedy: bool
    ) -> Any:
        stock = partial(self._stock, *values, **named)
        # While this request pauses, another may change a config for its own call. So the first
        # pause comes only once `generate` has read the settings, and a repeat puts them back.
        settings = [(vars(each), dict(vars(each))) for each in self._configs(named)]
        join_once = lru_cache(self._wait_for_next_step)
        processors = transformers.LogitsProcessorList([partial(self._end_step, is_greedy)])
        try:
            made = _sharing(partial(stock, logits_processor=processors), join_once)
        except _NearTie:
            return _with_settings(settings, stock)
        if is_greedy and self._guard.wants_check():
            self._guard.agrees(made, alone := _with_settings(settings, stock))
            return alone
        return made

    def _end_step(self, is_greedy: bool, ids: Tensor, scores: Tensor) -> Tensor:
        if is_greedy and not calls.margins(scores) >= calls.MIN_MARGIN:
            raise _NearTie
        self._wait_for_next_step()
        return scores

    def _wait_for_next_step(self) -> None:
        with checks.pausable():
            self._next_step(None)

    def _configs(self, named: dict[str, Any]) -> list[Any]:
        own = getattr(self._model, "generation_config", None), named.get("generation_config")
        return [each for each in (self._model.config, *own) if each is not None]

    def _samples(self, values: tuple[Any, ...], named: dict[str, Any]) -> bool | None:
        """Whether the call samples. None if that is uncertain, or the call cannot be shared."""
        model, (ids,) = self._model, values or [named["input_ids"]]
        configs = self._configs(named)

        def candidates(name: str) -> list[Any]:
            """The values that may apply, since releases differ on which config comes first."""
            if named.get(name) is not None:
                return [named[name]]
            return [getattr(each, name, None) for each in configs]

        is_plain = (
            named.keys() <= _SHAREABLE
            and len(ids) == 1
            and not any(value for name in _OTHER_SEARCHES for value in candidates(name))
            and all(value in (None, 1) for name in _COUNTS for value in candidates(name))
            and not is_autocasting(model.device)
            and calls.is_stock(model)
            and self._guard.allows()
        )
        samples = set(map(bool, candidates("do_sample")))
        return samples.pop() if is_plain and len(samples) == 1 else None


def _with_settings(
    settings: list[tuple[dict[str, Any], dict[str, Any]]], call: Callable[[], Any]
) -> Any:
    """Makes the call while each config's attributes have their saved values."""
    latest = [dict(attributes) for attributes, _ in settings]
    for attributes, saved in settings:
        attributes.clear()
        attributes.update(saved)
    try:
        return call()
    finally:
        for (attributes, _), now in zip(settings, latest):
            attributes.clear()
            attributes.update(now)
