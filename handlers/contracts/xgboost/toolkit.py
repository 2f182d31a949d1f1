"""Stand-ins for `sagemaker_xgboost_container`, which only its image has."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from ..container.partial import modules, refuse
from . import PACKAGE, TRAINING_MODULES, formats
from .decoding import decoder


def json_to_jsonlines(json_data: Any) -> bytes:
    content = json_data if isinstance(json_data, dict) else json.loads(json_data)
    if len(content) != 1:
        raise ValueError("The JSON must have exactly one key.")
    return "".join(f"{json.dumps(each)}\n" for each in next(iter(content.values()))).encode()


def _for_training(name: str) -> Any:
    """Return a stub for a training function, which a script may import but not call in serving."""
    if name.startswith("__") or name.isupper():
        refuse(PACKAGE, name)
    return partial(_refuse_training, name)


def _refuse_training(name: str, /, *_: Any, **__: Any) -> Any:
    raise NotImplementedError(f"rehost does not support {name}, which is for training.")


_DECODERS = ("decode", "csv_to_dmatrix", "libsvm_to_dmatrix", "recordio_protobuf_to_dmatrix")
_CONTENT = {
    "encoder": {
        **{name: getattr(decoder, name) for name in _DECODERS},
        "json_to_jsonlines": json_to_jsonlines,
    },
    "constants.xgb_content_types": {
        "LIBSVM": formats.LIBSVM,
        "X_LIBSVM": formats.X_LIBSVM,
        "X_PARQUET": "application/x-parquet",
        "X_RECORDIO_PROTOBUF": formats.RECORDIO,
    },
}
MODULES = modules(PACKAGE, _CONTENT)
for _name in TRAINING_MODULES:
    MODULES[f"{PACKAGE}.{_name}"] = {"__getattr__": _for_training}
MODULES[f"{PACKAGE}.data_utils"].update(
    {name.upper().replace("-", "_"): name for name in (*formats.NAMES.values(), "parquet")},
    get_content_type=formats.of,
)
