"""Without `image` or `contract` a script's family is a guess, which must not decide a number."""

from __future__ import annotations

import ast
import math
from pathlib import Path
from typing import Any

from ....configs import LoadError
from ...errors import BadRequest
from ...planning.archive import Archive
from ...planning.detection import outline
from . import signatures

WAY_OUT = "Set the model's `image` to the endpoint's image, or its `contract` to"


def is_guess(archive: Archive) -> bool:
    return not (archive.options.contract or archive.options.image)


def refuse_numbers(data: Any) -> None:
    """Bare numbers are the only body that both of these containers' default input_fn can read."""
    first = data
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, (int, float)) or hasattr(first, "dtype"):
        raise BadRequest(
            "PyTorch's container passes these numbers on as a float32 tensor, and Hugging Face's "
            f"as they are. {WAY_OUT} pytorch or huggingface."
        )


def refuse_rounding(array: Any) -> None:
    """Above 2**24 a float32 loses whole units, so an id or a timestamp becomes another."""
    for value in array[abs(array) > 2**24].tolist() if array.dtype.kind in "iuf" else ():
        mantissa, exponent = math.frexp(value)
        if math.isfinite(value) and math.ldexp(round(mantissa * 2**24), exponent - 24) != value:
            raise BadRequest(
                f"The scikit-learn and PyTorch containers round {value} to float32, and the "
                f"generic toolkit does not. {WAY_OUT} sklearn, pytorch or sagemaker."
            )


def refuse_two_ways_to_predict(model: Any) -> None:
    if callable(model) and hasattr(model, "predict"):
        raise LoadError(
            f"PyTorch's default predict_fn calls this {type(model).__name__}, and scikit-learn's "
            f"calls its `predict`. {WAY_OUT} pytorch or sklearn."
        )


def refuse_array_or_tensor(script: Path | None) -> None:
    """These methods divide by n on an array, and by n - 1 on a tensor."""
    shown = outline.of(script)
    is_torchs = "torch" in shown.imports and not {"sklearn", "joblib"} & shown.imports
    if is_torchs or "input_fn" in shown.names:
        return
    data, nodes = predict_fn_of(script)
    for node in nodes:
        is_spread = isinstance(node, ast.Attribute) and node.attr in ("std", "var")
        if is_spread and getattr(node.value, "id", "") == data:  # pyright: ignore[reportAttributeAccessIssue]
            raise LoadError(
                f"predict_fn takes the spread of `{data}`, which differs between PyTorch's tensor "
                f"and the other containers' array. {WAY_OUT} pytorch, sklearn or sagemaker."
            )


def predict_fn_of(script: Path | None) -> tuple[str, list[ast.AST]]:
    """The name of its first parameter, and its code. No code if it assigns to that name."""
    function = signatures.definition(outline.parse_or_empty(script), "predict_fn")
    if not (function and function.args.args):
        return "", []
    data, nodes = function.args.args[0].arg, list(ast.walk(function))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return data, [] if data in stored else nodes
