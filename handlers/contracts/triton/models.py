"""What Triton does around every backend: checking a call against the config, and reshaping."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Dict, Protocol

import numpy as np

from ....configs import LoadError
from ...errors import BadRequest, RequestError
from ...planning.archive import BatchOptions
from ...worker.placement import Placement
from . import config as configs
from . import tensors
from .config import Config
from .variables import Settings

Arrays = Dict[str, np.ndarray]


@dataclass
class Call:
    inputs: Arrays
    outputs: Sequence[str] = ()  # empty means all outputs
    id: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    correlation_id: int | str = 0
    flags: int = 0  # 1 starts a sequence, and 2 ends one
    timeout: int = 0


@dataclass
class Result:
    outputs: Arrays
    parameters: dict[str, Any] = field(default_factory=dict)


class Server(Protocol):
    """What a model may ask of the handler."""

    settings: Settings
    batch: BatchOptions
    import_path: list[str]  # sys.path without any model's folders

    def model(self, name: str, version: int = -1) -> Model: ...


@dataclass(frozen=True)
class Source:
    """One version of a model, ready to load."""

    config: Config
    version: int
    root: Path  # of the archive
    folder: Path
    file: Path
    placement: Placement  # has no GPU if the model asks for the CPU
    server: Server


class Model(ABC):
    why_alone = ""  # why requests are not batched despite dynamic_batching, if they are not

    def __init__(self, source: Source) -> None:
        self.source, self.config, self.name = source, source.config, source.config["name"]

    def settle(self) -> None:
        """Validate the config and derive the model's settings.

        A backend calls this when it is final.
        """
        config = self.config
        configs.fill_defaults(config)
        configs.refuse_unsupported(config)
        configs.check_tensors(config)
        if not config["output"] and not config["input"]:
            raise LoadError("It needs a config.pbtxt that lists its inputs and outputs.")
        self.inputs, self.outputs = (configs.by_name(config, side) for side in ("input", "output"))
        self.has_rows = config["max_batch_size"] > 0
        joined = config["max_batch_size"] if configs.joins_requests(config) else 1
        self.max_joined_rows = min(joined, self.source.server.batch.max_size or joined)
        self._labels = {
            name: _lines(self.source.folder / each["label_filename"])
            for name, each in self.outputs.items()
            if each["label_filename"]
        }

    @abstractmethod
    def run(self, call: Call) -> Result:
        """Run a validated call, which names its outputs. Its arrays must not be modified."""

    def infer(self, call: Call) -> Result:
        self._check(call)
        inputs = {
            name: self._reshaped(values, each["dims"], each["reshape"]["shape"])
            if "reshape" in (each := self.inputs[name])
            else values
            for name, values in call.inputs.items()
        }
        wanted = call.outputs or list(self.outputs)
        result = self.run(replace(call, inputs=inputs, outputs=wanted))
        outputs = {name: each for name, each in result.outputs.items() if name in wanted}
        for name, values in outputs.items():
            if "reshape" in (each := self.outputs[name]):
                outputs[name] = self._reshaped(values, each["reshape"]["shape"], each["dims"])
        return Result(outputs, result.parameters)

    def require_input(self, name: str, datatype: str, shape: Sequence[int]) -> None:
        if (declared := self.inputs.get(name)) is None:
            raise self._unknown("input", name)
        subject = f"The input {name!r} of the model {self.name}"
        if datatype != (expected := tensors.datatype_of(declared["data_type"])):
            raise BadRequest(f"{subject} must be {expected}, not {datatype[:20]}.")
        if not configs.fits(shape, full := configs.full_shape(self.config, declared["dims"])):
            note = " Its first axis is the batch." if self.has_rows else ""
            raise BadRequest(f"{subject} must have the shape {full}, not {list(shape)}.{note}")
        if self.has_rows and not 1 <= shape[0] <= self.config["max_batch_size"]:
            raise BadRequest(
                f"{subject} has a batch size of {shape[0]}, which must be from 1 to its "
                f"max_batch_size, {self.config['max_batch_size']}."
            )

    def rows(self, inputs: Arrays) -> int:
        return len(next(iter(inputs.values()))) if self.has_rows and inputs else 1

    def labels(self, output: str) -> Sequence[bytes]:
        return self._labels.get(output, ())

    def is_ready(self) -> bool:
        return True

    def close(self) -> None:  # noqa: B027
        """Frees what the model holds outside this process."""

    def _check(self, call: Call) -> None:
        for name, values in call.inputs.items():
            self.require_input(name, tensors.DATATYPES[values.dtype], values.shape)
        for name, each in self.inputs.items():
            if name not in call.inputs and not each["optional"]:
                raise BadRequest(f"The model {self.name} needs the input {name!r}.")
        if self.has_rows and len(set(map(len, call.inputs.values()))) > 1:
            raise BadRequest(f"The inputs of the model {self.name} must have one batch size.")
        for name in call.outputs:
            if name not in self.outputs:
                raise self._unknown("output", name)

    def _unknown(self, side: str, name: str) -> BadRequest:
        known = ", ".join(configs.by_name(self.config, side))
        return BadRequest(f"The model {self.name} has no {side} {name[:200]!r}, only {known}.")

    def _reshaped(self, values: np.ndarray, dims: list[int], to: list[int]) -> np.ndarray:
        dims, to = (configs.full_shape(self.config, each) for each in (dims, to))
        free = (size for size, declared in zip(values.shape, dims) if declared == -1)
        shape = [next(free, 1) if size == -1 else size for size in to]
        if math.prod(shape) != values.size:
            raise RequestError(
                f"The model {self.name} made an output of shape {list(values.shape)}, which does "
                f"not fit its reshape, {dims}."
            )
        return values.reshape(shape)


def _lines(path: Path) -> list[bytes]:
    text = path.read_text("utf-8-sig", errors="surrogateescape")
    return text.encode(errors="surrogateescape").split(b"\n")
