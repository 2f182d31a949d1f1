"""Runs many requests in one forward pass of the whole model, on a GPU.

Launching a kernel costs more than its arithmetic, and synchronizing with the GPU costs more still.
So kernels are launched per batch, not per request, and a batch synchronizes at most once before its
forward pass and once after it.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Dict

import numpy
import torch
from torch import Tensor

from ...batching.scheduler import DEFAULT_MAX_ROWS, BatchedCall
from ..encoders.attention import Padded, Padding
from ..encoders.layouts import LAYOUTS, layout_of, require_plain_encoder
from ..encoders.packed_layers import TorchLayers, model_output, probe_calls
from ..guard import checks, overriding
from ..suitability import OnDisabled

IMAGE_ARCHITECTURES = ("convnext", "deit", "resnet", "swin", "vit")

_MAX_TOKENS, _MAX_IMAGES = 16384, 32
_HEADS = (
    "ForImageClassification", "ForMaskedLM", "ForQuestionAnswering", "ForSequenceClassification",
    "ForTokenClassification",
)  # fmt: skip

Inputs = Dict[str, Tensor]


def is_on_gpu(model: Any) -> bool:
    return model.device.type != "cpu"


def install(model: Any, max_rows: int | None, on_disabled: OnDisabled) -> tuple[str, str]:
    base = model.base_model
    require_plain_encoder(base)
    has_stock_head = type(model).__name__.endswith(_HEADS) and checks.has_stock_forward(model)
    whole = model if has_stock_head else base
    kind = _Texts if base.config.model_type in LAYOUTS else _Images
    forward = kind(whole, max_rows, on_disabled)
    forward.probe()
    overriding.override(whole, "forward", forward)
    return "one pass for many calls", f"batched: up to {forward.batched.max_rows} rows share a pass"


def accepts_host_tensors(model: Any) -> bool:
    """Whether the model takes tensors on the host, and moves them to its device itself."""
    return isinstance(inspect.unwrap(overriding.current_method(model, "forward")), _SharedForward)


class _SharedForward:
    inputs: tuple[str, ...]  # the first is required
    batched: BatchedCall[Inputs, Any]

    def __init__(self, model: Any, on_disabled: OnDisabled) -> None:
        self._model, self._device, self._guard = (
            model,
            model.device,
            checks.Guard(model, on_disabled),
        )
        self._stock = overriding.stock_method(model, "forward")
        self._arguments = checks.Arguments(model)

    def __call__(self, *values: Any, **named: Any) -> Any:
        given = self._arguments.by_name(values, named)
        inputs = {name: given.pop(name) for name in self.inputs if given.get(name) is not None}
        self._check_length(inputs, given)
        if not self._suits(inputs, given):
            return self._alone(*values, **named)
        first = inputs[self.inputs[0]]
        with checks.pausable():
            found = self.batched(
                inputs,
                key=(first.device, *((name, each.dtype) for name, each in inputs.items()))
                + self._key(first),
                rows=len(first),
                tokens=first.numel(),
            )
        if found is None:
            return self._alone(*values, **named)
        # The stock call comes second, so that the shared pass refuses a bad index first.
        stock = self._alone(*values, **named) if self._guard.wants_check() else None
        if stock and not all(
            self._guard.agrees(found[k], stock[k].to(first.device)) for k in stock
        ):
            return stock
        return found

    @torch.no_grad()
    def probe(self) -> None:
        calls = self._probes(torch.Generator().manual_seed(0))
        for found, call in zip(self._run(calls), calls):
            for name, expected in self._alone(**call).items():
                checks.require_same(found[name], expected.cpu())

    def _alone(self, *values: Any, **named: Any) -> Any:
        device = self._model.device

        def moved(value: Any) -> Any:
            return value.to(device) if isinstance(value, Tensor) else value

        return self._stock(*map(moved, values), **{k: moved(each) for k, each in named.items()})

    def _suits(self, inputs: Inputs, options: dict[str, Any]) -> bool:
        first = inputs.get(self.inputs[0])
        return (
            type(first) is Tensor
            and first.numel() > 0
            and self._has_shape(first)
            and all(
                type(each) is Tensor and (each.shape, each.device) == (first.shape, first.device)
                for each in inputs.values()
            )
            and checks.wants_usual_output(self._model.config, options)
            and checks.is_plain_inference(self._device)
            and self._guard.allows()
            and not checks.has_hooks(self._model.base_model)
        )

    def _check_length(self, inputs: Inputs, options: dict[str, Any]) -> None: ...

    def _key(self, first: Tensor) -> tuple[Any, ...]:
        return ()

    def _has_shape(self, first: Tensor) -> bool:
        raise NotImplementedError

    def _probes(self, generator: torch.Generator) -> list[Inputs]:
        raise NotImplementedError

    def _run(self, calls: list[Inputs]) -> Sequence[Any]:
        """Returns each call's output, or None for a call that must take the stock path."""
        raise NotImplementedError


class _Images(_SharedForward):
    inputs = ("pixel_values",)

    def __init__(self, model: Any, max_rows: int | None, on_disabled: OnDisabled) -> None:
        super().__init__(model, on_disabled)
        self.batched = BatchedCall(self._run, max_rows or _MAX_IMAGES)

    def _key(self, first: Tensor) -> tuple[Any, ...]:
        return tuple(first.shape[1:])

    def _has_shape(self, first: Tensor) -> bool:
        return first.ndim == 4

    def _probes(self, generator: torch.Generator) -> list[Inputs]:
        config, dtype = self._model.config, self._model.dtype
        size = getattr(config, "image_size", 224)
        shape = config.num_channels, *((size, size) if isinstance(size, int) else size)
        # A full batch, since the choice of kernels, and so of TF32's rounding, depends on its size.
        images = torch.randn(max(self.batched.max_rows, 2), *shape, generator=generator).to(dtype)
        return [{"pixel_values": each} for each in images.split(1)]

    @torch.no_grad()
    def _run(self, calls: list[Inputs]) -> Sequence[Any]:
        if len(calls) == 1:
            return [None]
        images = [call["pixel_values"] for call in calls]
        output = self._stock(pixel_values=torch.cat(images).to(self._device, non_blocking=True))
        rows, home = list(map(len, images)), images[0].device
        return _outputs(output, {k: _split(each.to(home), rows, 0) for k, each in output.items()})


class _Texts(_SharedForward):
    """The stock embeddings and head see padded rows. The layers between see packed tokens."""

    inputs = ("input_ids", "attention_mask", "token_type_ids")

    def __init__(self, model: Any, max_rows: int | None, on_disabled: OnDisabled) -> None:
        base = self._base = model.base_model
        self.batched = BatchedCall(self._run, max_rows or DEFAULT_MAX_ROWS, _MAX_TOKENS)
        self._layers = TorchLayers(layout_of(base).layers_of(base), base.config.num_attention_heads)
        self._first_only = type(model).__name__.endswith("ForSequenceClassification")
        self._has_types = hasattr(base.embeddings, "token_type_embeddings")
        self._padding: ContextVar[Padding | None] = ContextVar("padding", default=None)
        # RoBERTa counts positions from after the id of its padding.
        skipped = base.config.pad_token_id + 1 if base.config.model_type.endswith("roberta") else 0
        self._max_length = base.config.max_position_embeddings - skipped
        if base is not model:
            stock = overriding.stock_method(base, "forward")
            overriding.override(
                base,
                "forward",
                lambda *v, **n: (self._encode if self._padding.get() else stock)(*v, **n),
            )
        # This comes last, or the guard would take the override above for a change by user code.
        super().__init__(model, on_disabled)

    def _check_length(self, inputs: Inputs, options: dict[str, Any]) -> None:
        """Refuses a text that is too long, which would make every later GPU call fail."""
        length = [0, *getattr(inputs.get("input_ids"), "shape", ())][-1]
        if length > self._max_length and options.get("position_ids") is None:
            raise IndexError(f"An input has {length} tokens; the model takes {self._max_length}.")

    def _has_shape(self, first: Tensor) -> bool:
        return first.ndim == 2 and not first.is_floating_point()

    def _probes(self, generator: torch.Generator) -> list[Inputs]:
        return probe_calls(self._base, generator)

    @torch.no_grad()
    def _run(self, calls: list[Inputs]) -> Sequence[Any]:
        shapes, home = [call["input_ids"].shape for call in calls], calls[0]["input_ids"].device
        lengths = [length for rows, length in shapes for _ in range(rows)]
        joined = torch.cat([_one_row(call[name]) for name in calls[0] for call in calls], 1)
        joined = joined.view(len(calls[0]), -1)
        if not self._validate(dict(zip(calls[0], joined.cpu().numpy())), lengths):
            if len(calls) > 1:
                raise ValueError("One of these calls must run alone.")
            return [None]
        if len(lengths) == 1:  # Packing a lone text would only add kernels.
            return [None]
        padding = Padding(lengths, self._base.config.num_attention_heads, self._device)
        on_device = joined.to(self._device, torch.long, non_blocking=True)
        padded = dict(zip(calls[0], on_device[:, padding.tokens]))
        mask = padded.get("attention_mask")
        padded["attention_mask"] = padding.real if mask is None else padding.real * mask
        previous = self._padding.set(padding)
        try:
            output = (self._encode if self._base is self._model else self._stock)(**padded)
        finally:
            self._padding.reset(previous)
        pieces = {}
        for name, each in output.items():
            if self._first_only or name == "pooler_output":
                pieces[name] = _split(each.to(home), [rows for rows, _ in shapes], 0)
            else:
                packed = each[padding.rows, padding.columns][None].to(home)
                cut = _split(packed, [shape.numel() for shape in shapes], 1)
                pieces[name] = list(map(_in_rows, cut, shapes))
        return _outputs(output, pieces)

    def _validate(self, inputs: dict[str, Any], lengths: list[int]) -> bool:
        """Whether the masks can be batched. Raises `IndexError` for a bad id, as a CPU does."""
        tables = {"input_ids": self._base.embeddings.word_embeddings}
        if self._has_types:
            tables["token_type_ids"] = self._base.embeddings.token_type_embeddings
        for name, table in tables.items():
            ids = inputs.get(name)
            if ids is not None and not 0 <= ids.min() <= ids.max() < len(table.weight):
                raise IndexError(f"One of the {name} is out of the model's range.")
        if (mask := inputs.get("attention_mask")) is None or (mask == 1).all():
            return True
        starts = numpy.cumsum([0, *lengths[:-1]])
        return bool(numpy.isin(mask, (0, 1)).all() and numpy.add.reduceat(mask, starts).all())

    def _encode(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Any = None, **_: Any
    ) -> Any:
        base, padding = self._base, self._padding.get()
        assert padding
        types = {"token_type_ids": token_type_ids} if self._has_types else {}
        tokens = base.embeddings(input_ids=input_ids, **types)[padding.rows, padding.columns]
        tokens = self._layers.run(tokens, Padded(padding, attention_mask), self._first_only)
        return model_output(base, tokens[:, None] if self._first_only else tokens[padding.tokens])


def _one_row(rows: Tensor) -> Tensor:
    return rows if len(rows) == 1 else rows.reshape(1, -1)


def _in_rows(piece: Tensor, shape: torch.Size) -> Tensor:
    return piece if shape[0] == 1 else piece.view(*shape, *piece.shape[2:])


def _split(whole: Tensor, sizes: list[int], dim: int) -> list[Tensor]:
    """Splits into copies, since a view would let one caller read the others' values."""
    return list(torch.split_with_sizes_copy(whole, sizes, dim))  # pyright: ignore[reportArgumentType]


def _outputs(output: Any, pieces: dict[str, list[Tensor]]) -> list[Any]:
    each_call = zip(*pieces.values())
    return [type(output)(**dict(zip(pieces, own))) for own in each_call]
