"""The files that the default `model_fn` reads."""

from __future__ import annotations

import json
import struct
from pathlib import Path

from ....configs import LoadError
from ...planning.archive import Archive

CHECKPOINT = ("model-symbol.json", "model-0000.params", "model-shapes.json")

# These operators read their second input, the label, only in training.
_LOSSES = (
    "LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput", "SVMOutput",
    "Softmax", "SoftmaxOutput",
)  # fmt: skip
_MAX_NAME_BYTES = 1 << 24


def require_checkpoint(archive: Archive) -> None:
    for name in CHECKPOINT:
        if not (archive.root / name).is_file():
            raise LoadError(
                f"{name} is missing. Without a model_fn, the archive needs {', '.join(CHECKPOINT)} "
                "at its top level."
            )
    graph, params, shapes = (archive.root / name for name in CHECKPOINT)
    inputs = [name for name, _ in read_shapes(shapes)]
    # The file ends with the arrays' names, each prefixed with its length.
    with params.open("rb") as file:
        file.seek(max(params.stat().st_size - _MAX_NAME_BYTES, 0))
        ending = file.read()

    def is_stored(name: str) -> bool:
        keys = (f"{kind}:{name}".encode() for kind in ("arg", "aux"))
        return any(ending.rfind(struct.pack("<Q", len(key)) + key) >= 0 for key in keys)

    # MXNet would silently use zeros for missing weights.
    if lacking := [name for name in _needed(graph) if name not in inputs and not is_stored(name)]:
        raise LoadError(
            f"The outputs of {graph.name} need {', '.join(lacking[:10])}, which {params.name} "
            f"lacks. Save the checkpoint again with all weights; list an input in {shapes.name}."
        )


def read_shapes(path: str | Path, size: int | None = 1) -> list[tuple[str, list[int]]]:
    """Each input's name and shape, with `size` rows if that is given."""
    try:
        return [
            (each["name"], [size or each["shape"][0], *each["shape"][1:]])
            for each in json.loads(Path(path).read_bytes())
        ]
    except (ValueError, LookupError, TypeError):
        raise LoadError(
            f'{Path(path).name} must be a list of {{"name": ..., "shape": [...]}}.'
        ) from None


def _needed(path: Path) -> list[str]:
    """The variables on which the graph's outputs depend."""
    try:
        graph = json.loads(path.read_bytes())
        nodes, reached = graph["nodes"], {head[0] for head in graph["heads"]}
        # Nodes are in topological order, so one backward pass reaches every input.
        for number, node in reversed(list(enumerate(nodes))):
            if number in reached:
                used = node["inputs"][:1] if node["op"] in _LOSSES else node["inputs"]
                reached.update(each[0] for each in used)
        return [nodes[n]["name"] for n in sorted(reached) if nodes[n]["op"] == "null"]
    except (ValueError, LookupError, TypeError) as error:
        raise LoadError(f"{path.name} is not an MXNet graph ({error!r}).") from None
