"""Checks a compiled archive's files. DLR's own errors are empty, and some are crashes."""

from __future__ import annotations

import json
import platform
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ....configs import LoadError
from ...planning.archive import Archive

HOOKS = ("neo_preprocess", "neo_postprocess")

_NOT_GRAPHS = ("model-shapes.json", "hyperparams.json")
_PROCESSORS = {3: "x86", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}


@dataclass(frozen=True)
class Artifact:
    kind: Literal["graph", "vm", "trees"]
    device: str | None  # the device that the model was compiled for, if recorded
    tensors: dict[str, tuple[str, list[int]]] = field(default_factory=dict)  # name: dtype, shape
    is_sparse: bool = False  # whether the trees were compiled to treat 0 as a missing value


def libraries(archive: Archive) -> list[Path]:
    return [path for path in archive.with_suffix(".so") if path.name != "libdlr.so"]


def inspect(archive: Archive) -> Artifact:
    _exactly_one(libraries(archive), "compiled .so")
    for library in archive.with_suffix(".so"):
        _check_processor(library)
    metas = archive.with_suffix(".meta")
    device = _target_device(metas[0]) if metas else None
    if archive.with_suffix(".ro"):
        _exactly_one(metas, ".meta")
        return Artifact("vm", device)
    graphs = [path for path in archive.with_suffix(".json") if path.name not in _NOT_GRAPHS]
    if not archive.with_suffix(".params") and not any("arg_nodes" in _json(g) for g in graphs):
        is_sparse = any(_json(meta).get("Model", {}).get("SparseInput") == "1" for meta in metas)
        return Artifact("trees", device, is_sparse=is_sparse)
    _exactly_one(archive.with_suffix(".params"), ".params")
    return Artifact("graph", device, _graph_inputs(_exactly_one(graphs, "graph .json")))


def image_shape(archive: Archive) -> tuple[int, int, int]:
    """Channels, height and width for the built-in image classifier."""
    try:
        shapes = json.loads((archive.root / "model-shapes.json").read_bytes())
        _, channels, height, width = shapes[-1]["shape"]
        if channels in (1, 3):
            return channels, height, width
    except (OSError, ValueError, LookupError, TypeError):
        pass
    raise LoadError(
        "Without a script the model is served as an image classifier, which needs "
        'model-shapes.json: [{"name": ..., "shape": [N, 1 or 3, H, W]}]. If it has a script, '
        "give its address as `script` or SAGEMAKER_SUBMIT_DIRECTORY."
    )


def _exactly_one(paths: list[Path], what: str) -> Path:
    if len(paths) != 1:
        raise LoadError(
            f"A Neo archive needs exactly one {what} file at its top level, and this has "
            f"{', '.join(path.name for path in paths) or 'none'}. Put other files in a subfolder."
        )
    return paths[0]


def _check_processor(library: Path) -> None:
    with library.open("rb") as file:
        header = file.read(20)
    if len(header) < 20 or not header.startswith(b"\x7fELF"):
        raise LoadError(f"{library.name} is not a Linux library. Compile the model for Linux.")
    (machine,) = struct.unpack("<H" if header[5] == 1 else ">H", header[18:])
    built_for = _PROCESSORS.get(machine, f"ELF machine {machine}")
    if built_for != platform.machine():
        raise LoadError(
            f"{library.name} was compiled for {built_for}, and this node is {platform.machine()}. "
            "Compile the model for this processor, or run it on a node of that kind."
        )


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return {}


def _target_device(meta: Path) -> str | None:
    return str(_json(meta).get("Requirements", {}).get("TargetDeviceType") or "").lower() or None


def _graph_inputs(path: Path) -> dict[str, tuple[str, list[int]]]:
    graph = _json(path)
    try:
        nodes, first_entry = graph["nodes"], graph["node_row_ptr"]
        for node, *_ in [*graph["heads"], *(ref for each in nodes for ref in each["inputs"])]:
            if not 0 <= node < len(nodes):
                raise LoadError(f"The graph {path.name} refers to node {node}, which it lacks.")
        dtypes, shapes = graph["attrs"]["dltype"][1], graph["attrs"]["shape"][1]
        return {
            nodes[node]["name"]: (dtypes[first_entry[node]], shapes[first_entry[node]])
            for node in graph["arg_nodes"]
        }
    except (LookupError, TypeError, ValueError) as error:
        raise LoadError(
            f"{path.name} is not a TVM graph ({error!r}). Compile the model again."
        ) from None
