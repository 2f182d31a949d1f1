from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ....configs import LoadError
from ...codecs import arrays, text
from ...errors import BadRequest, summary
from ...interface import Handler, Response
from ...planning.detection import outline
from ...worker.placement import LoadInputs
from ..container import entry, guess
from ..container.defaults import Defaults
from ..container.handler import ScriptHandler
from ..container.hooks import Hook
from ..container.process import enter_container
from ..container.results import encoded
from .files import saved_model

# torch raises the same exception type for bad input and for internal errors, so match the message.
_WRONG_INPUT = re.compile(
    r"shape|size|dimension|dtype|scalar type|channels|out of range|expected \d+d", re.IGNORECASE
)


def load(given: LoadInputs) -> Handler:
    enter_container(given)
    return ScriptHandler(given, PyTorchDefaults(given.archive, given.placement))


class PyTorchDefaults(Defaults):
    def model_fn(self, model_dir: str) -> Any:
        return load_torchscript(model_dir, self.placement.device)

    def input_fn(self, body: text.Body, content_type: str | None) -> Any:
        return as_tensor(self.decode(body, content_type, float32=True), self.placement.device)

    def predict_fn(self, data: Any, model: Any) -> Any:
        return self._predict(data)

    def output_fn(self, prediction: Any, accept: str) -> Any:
        return super().output_fn(untensored(prediction), accept)

    def finish(self, result: Any, accept: str, response: Response) -> None:
        super().finish(encoded(result), accept, response)

    def adopt(self, model: Any, own: Mapping[str, Hook]) -> None:
        if {"predict_fn", "transform_fn"} & own.keys():
            return
        if not callable(model):
            raise LoadError(
                f"model_fn returned a {type(model).__name__}, which the default predict_fn "
                "cannot call. Define predict_fn, or if it has `predict` set `contract` to sklearn."
            )
        if self.is_guess and {"joblib", "sklearn"} & outline.of(entry.peek(self.archive)).imports:
            guess.refuse_two_ways_to_predict(model)
        if isinstance(model, torch.nn.Module):
            model.to(self.placement.device).eval()
        self._predict = self.stacked(lambda data: predict(data, model, self.placement.device))


def load_torchscript(model_dir: str, device: str) -> Any:
    return torch.jit.load(str(saved_model(Path(model_dir))), map_location=device)


def as_tensor(array: Any, device: str) -> torch.Tensor:
    try:
        return torch.from_numpy(arrays.dense(array)).to(device)
    except (TypeError, ValueError) as error:
        raise BadRequest(f"The array cannot become a tensor: {error}") from None


def predict(data: Any, model: Any, device: str) -> Any:
    try:
        with torch.no_grad():
            return model(data.to(device) if isinstance(data, torch.Tensor) else data)
    except (RuntimeError, IndexError, ValueError) as error:
        # TorchScript puts its own traceback first.
        reason = str(error).strip().rpartition("\n")[2]
        if "CUDA" in str(error) or not _WRONG_INPUT.search(reason):
            raise
        shape = f" of shape {list(data.shape)}" if isinstance(data, torch.Tensor) else ""
        raise BadRequest(
            f"The model cannot take this input{shape}: {reason or summary(error)}"
        ) from None


def untensored(prediction: Any) -> Any:
    return prediction.tolist() if isinstance(prediction, torch.Tensor) else prediction
