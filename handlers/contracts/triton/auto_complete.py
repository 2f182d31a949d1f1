"""The object that a model.py's `auto_complete_config` is given."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from . import config as configs
from . import tensors

_REQUIRED = {"name", "data_type", "dims"}
_TYPES = {"TYPE_BF16", *map(tensors.declared_as, tensors.DTYPES)}


class ModelConfig:
    def __init__(self, model_config: str) -> None:
        # Some scripts access this attribute directly.
        self._model_config = json.loads(model_config)

    def as_dict(self) -> configs.Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (given := self._model_config["max_batch_size"]) > max_batch_size:
            raise ValueError(f"config.pbtxt has a max_batch_size above {max_batch_size}: {given}")
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        policy = self._model_config.setdefault("model_transaction_policy", {"decoupled": False})
        policy.update(transaction_policy_dict)

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, {*_REQUIRED, "optional"})

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, _REQUIRED)

    def _add(self, side: str, tensor: Mapping[str, Any], allowed: set[str]) -> None:
        if not (_REQUIRED <= set(tensor) <= allowed and tensor["data_type"] in _TYPES):
            raise ValueError(f"an {side} has a name, dims and a data_type such as TYPE_FP32")
        if (known := configs.by_name(self._model_config, side).get(tensor["name"])) is None:
            self._model_config[side].append(dict(tensor))
            return
        for key, value in {**tensor, "dims": list(tensor["dims"])}.items():
            if known.get(key, value) not in (value, [], "TYPE_INVALID"):
                raise ValueError(f"config.pbtxt gives the {side} {known['name']} another {key}")
            known[key] = value
