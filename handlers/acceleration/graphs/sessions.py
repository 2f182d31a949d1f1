"""Runs an ONNX Runtime graph on a CPU, with as many threads as torch has at that moment.

ONNX Runtime's kernels are the fastest of those tried, and unlike oneDNN's they are not compiled and
cached for each new shape. A whole pass is one call, so a lane (see `lanes`) never waits for the
GIL.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...planning.launch import SERVER_PYTHON_VARIABLE
from ..suitability import version_of
from .shared_files import SharedFiles

_NAME = "graph.onnx"
_PARSER = Path(__file__).with_name("parse.py")
_OLDEST = (1, 19)  # The last release for Python 3.8 and 3.9.
_SHARES_PACKED_WEIGHTS = (1, 21)
_SAVE_PACKED_WEIGHTS = {
    "session.optimized_model_external_initializers_file_name": "weights",
    "session.save_external_prepacked_constant_initializers": "1",
}


def is_available() -> bool:
    try:
        import onnxruntime  # noqa: F401
    except ImportError:
        return False
    return version_of("onnxruntime") >= _OLDEST


class Sessions:
    def __init__(self, graph: str, weights: Mapping[str, Tensor], in_lanes: bool = True) -> None:
        """`graph` is in ONNX's text syntax."""
        # Every session maps the weights from one file, so a replica's workers hold them once.
        arrays = {name: weight.detach().contiguous().numpy() for name, weight in weights.items()}
        self._files = SharedFiles()
        folder = self._files.once(
            f"{graph}{list(arrays)}",
            arrays.values(),
            lambda at: _write(graph, arrays, str(at / _NAME)),
        )
        self._path = str(folder / _NAME)
        # A session's thread count is fixed, so idle sessions are pooled by thread count.
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        threads = torch.get_num_threads()
        # The sessions for a lone call and for the two lanes are made now, so that no request waits.
        lanes = [threads // 2] * 2 if in_lanes and threads % 2 == 0 else []
        for count in [threads, *lanes]:
            self._idle[count].append(_session(self._path, count))

    def __call__(self, inputs: Mapping[str, Any], output: str | None = None) -> Tensor:
        """Returns the named output, or else the graph's first."""
        threads = torch.get_num_threads()
        try:
            session = self._idle[threads].pop()
        except IndexError:
            session = _session(self._path, threads)
        try:
            return torch.from_numpy(session.run(output and [output], inputs)[0])
        finally:
            self._idle[threads].append(session)


def _write(graph: str, arrays: Mapping[str, Any], path: str) -> None:
    import onnxruntime

    # Parse with the server's Python, since old images cannot install the `onnx` package.
    command = [os.environ.get(SERVER_PYTHON_VARIABLE, sys.executable), "-EP", str(_PARSER)]
    shapes = {name: array.shape for name, array in arrays.items()}
    model = subprocess.check_output(command, input=json.dumps([graph, shapes]).encode())
    options = _options()
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in arrays.values()]
    options.add_external_initializers(list(arrays), values)
    options.optimized_model_filepath = path
    for key, value in _SAVE_PACKED_WEIGHTS.items():
        options.add_session_config_entry(key, value)
    onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _session(path: str, threads: int) -> Any:
    import onnxruntime

    options = _options()
    options.intra_op_num_threads = threads
    # ONNX Runtime's memory arena would never release the memory of the largest batch.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Work in small pieces, so that one thread takes over when another loses its core.
    options.add_session_config_entry("session.dynamic_block_base", "4")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Only errors.
    if version_of("onnxruntime") < _SHARES_PACKED_WEIGHTS:
        # These releases cannot share prepacked weights, so each session would hold its own copy.
        options.add_session_config_entry("session.disable_prepacking", "1")
    return options
