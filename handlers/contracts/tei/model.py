"""Runs the model without padding, so that no result depends on the other texts in its batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....configs import LoadError
from ... import timing
from ...acceleration import accelerate
from ...acceleration.encoders import packed_texts
from ...acceleration.encoders.layouts import LAYOUTS
from ...batching.scheduler import DEFAULT_MAX_ROWS, BatchedCall, map_batched
from ...planning.archive import Options
from ...runtimes import sentence_models
from .settings import POOLINGS, Settings, weights
from .tokenizing import Tokens

_MAX_STOCK_TOKENS = 2048  # the most tokens in one forward pass of a model that is not accelerated


class Model:
    def __init__(self, folder: Path, settings: Settings, options: Options, device: str) -> None:
        self._model = _load(folder, settings, options).to(device)
        self._dense = [_dense(folder, path) for path in settings.dense]
        self._pooling = settings.pooling
        self._has_types = getattr(self._model.config, "type_vocab_size", 0) > 1
        self.speedup = accelerate(self._model, options)
        self._packed = packed_texts.of(self._model)
        self.width: int = self._model.config.hidden_size
        self.dtype = str(self._model.dtype).rpartition(".")[2]
        rows = options.batch.max_size or DEFAULT_MAX_ROWS
        self._stacked = BatchedCall(self._run_stacked, rows, _MAX_STOCK_TOKENS)
        self._fast = self.speedup.batching if self._model.config.model_type in LAYOUTS else None
        self.batching = self._fast or "batched: texts of one length share a forward pass"

    def pooled(self, texts: Sequence[Tokens]) -> Any:
        """A numpy array with a row for each text: its vector, or a classifier's logits."""
        rows = torch.stack(self._map(self._pool, texts, self._pooling == "cls"))
        for layer in self._dense:
            rows = layer(rows)
        return rows.numpy()

    def unpooled(self, texts: Sequence[Tokens]) -> list[Any]:
        return self._map(lambda states: states.contiguous().numpy(), texts, False)

    def _map(
        self, reduce: Callable[[Tensor], Any], texts: Sequence[Tokens], first_only: bool
    ) -> list[Any]:
        timing.stage("model")
        found = map_batched(lambda tokens: reduce(self._output(tokens, first_only)), texts)
        timing.stage("encode")
        return found

    def _pool(self, output: Tensor) -> Tensor:
        if self._pooling == "splade":
            return output.amax(0).relu().log1p()
        if self._pooling is None:
            return output
        return sentence_models.POOLINGS[POOLINGS[self._pooling]](output)

    def _output(self, tokens: Tokens, first_only: bool) -> Tensor:
        if self._packed:
            return self._packed(tokens.ids, tokens.types, first_only).float()
        inputs = {"input_ids": torch.tensor([tokens.ids])}
        if self._has_types and any(tokens.types):
            inputs["token_type_ids"] = torch.tensor([tokens.types])
        if not self._fast:
            length = len(tokens.ids)
            return self._stacked(inputs, key=(length, len(inputs)), tokens=length)
        # An accelerated model batches this call with others, and moves the tensors to its GPU.
        with torch.no_grad():
            return self._model(**inputs)[0][0].float().cpu()

    @torch.no_grad()
    def _run_stacked(self, calls: list[dict[str, Tensor]]) -> list[Tensor]:
        device = self._model.device
        inputs = {name: torch.cat([call[name] for call in calls]).to(device) for name in calls[0]}
        mask = torch.ones_like(inputs["input_ids"])
        return list(self._model(**inputs, attention_mask=mask)[0].float().cpu())


def _load(folder: Path, settings: Settings, options: Options) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    kind = settings.config["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise LoadError(
            f"transformers {transformers.__version__} has no architecture {kind!r}. Name a release "
            "that has it in `requirements`."
        )
    config = transformers.CONFIG_MAPPING[kind].from_dict(dict(settings.config))
    config.use_cache, config.return_dict = False, True
    config.output_hidden_states = config.output_attentions = False
    heads = {None: "ForSequenceClassification", "splade": "ForMaskedLM"}
    model, report = getattr(
        transformers, f"AutoModel{heads.get(settings.pooling, '')}"
    ).from_pretrained(
        folder,
        config=config,
        dtype="auto" if options.precision == "checkpoint" else torch.float32,
        output_loading_info=True,
    )
    unused = ("pooler.",) if settings.pooling else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise LoadError(
            f"The model's files lack {len(missing)} of its weights, such as {missing[0]}, which "
            f"would be random. Save it as the {type(model).__name__} that config.json describes."
        )
    return model


def _dense(folder: Path, path: str) -> Callable[[Tensor], Tensor]:
    from safetensors.torch import load_file

    config, file = sentence_models.read(folder, f"{path}/config.json"), weights(folder / path)
    assert file
    saved = torch.load(file, "cpu", weights_only=True) if file.suffix == ".bin" else load_file(file)
    weight = saved["linear.weight"].float()
    bias = saved["linear.bias"].float() if config.get("bias", True) else None
    has_tanh = str(config.get("activation_function")).endswith("Tanh")

    def layer(rows: Tensor) -> Tensor:
        rows = torch.nn.functional.linear(rows, weight, bias)
        return rows.tanh() if has_tanh else rows

    return layer
