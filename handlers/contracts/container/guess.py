"""Refuses cases in which the answer depends on which container a script was written for.

Without `image` or `contract`, rehost can only guess the container.
"""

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
    """Refuse bare numbers, which PyTorch's and Hugging Face's input_fn decode differently.

    They are the only body that both defaults can read.
    """
    first = data
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, (int, float)) or hasattr(first, "dtype"):
        raise BadRequest(
            "PyTorch's container passes these numbers on as a float32 tensor, and Hugging Face's "
            f"as they are. {WAY_OUT} pytorch or huggingface."
        )


def refuse_rounding(array: Any) -> None:
    """Refuse values above 2**24 that float32 would change, such as ids and timestamps."""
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
    """Refuse a predict_fn that calls `std` or `var` on an input that may be an array or a tensor.

    These methods divide by n on an array, and by n - 1 on a tensor.
    """
    script_outline = outline.of(script)
    is_pytorch = (
        "torch" in script_outline.imports and not {"sklearn", "joblib"} & script_outline.imports
    )
    if is_pytorch or "input_fn" in script_outline.names:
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
    """Return the name of predict_fn's first parameter, and the function's AST nodes.

    The list of nodes is empty if the function reassigns that parameter.
    """
    function = signatures.definition(outline.parse_or_empty(script), "predict_fn")
    if not (function and function.args.args):
        return "", []
    data, nodes = function.args.args[0].arg, list(ast.walk(function))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return data, [] if data in stored else nodes
