"""One ONNX Runtime graph for a CPU, on all of torch's threads or on a lane's half of them.

Its kernels are the quickest of those tried, and unlike oneDNN's they are not compiled and kept for
each new shape. A whole pass is one call, so a lane never waits for the interpreter's lock.
"""

import tempfile
from collections.abc import Mapping
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

_HEADER = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>'
_SAVE_PACKED_WEIGHTS = {
    "session.optimized_model_external_initializers_file_name": "weights",
    "session.save_external_prepacked_constant_initializers": "1",
}


class Sessions:
    def __init__(self, graph: str, weights: Mapping[str, Tensor]) -> None:
        """`graph` is in ONNX's text syntax, and has one output."""
        self._threads = torch.get_num_threads()
        self._halves: SimpleQueue[Any] = SimpleQueue()
        # A session's threads are fixed. These map the weights from one file, and so hold them once.
        with tempfile.TemporaryDirectory(prefix="rehost-graph-") as folder:
            _write(graph, weights, path := f"{folder}/graph.onnx")
            self._whole = _session(path, self._threads)
            for _ in range(0 if self._threads % 2 else 2):
                self._halves.put(_session(path, self._threads // 2))

    def __call__(self, inputs: Mapping[str, Any]) -> Tensor:
        if 2 * torch.get_num_threads() != self._threads:
            return torch.from_numpy(self._whole.run(None, inputs)[0])
        session = self._halves.get()
        try:
            return torch.from_numpy(session.run(None, inputs)[0])
        finally:
            self._halves.put(session)


def _write(graph: str, weights: Mapping[str, Tensor], path: str) -> None:
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(_HEADER + graph)
    arrays = {name: weight.detach().contiguous().numpy() for name, weight in weights.items()}
    for name, array in arrays.items():
        model.graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=onnx.TensorProto.FLOAT,
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[{"key": "location", "value": "given"}],
        )
    options = onnxruntime.SessionOptions()
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in arrays.values()]
    options.add_external_initializers(list(arrays), values)
    options.optimized_model_filepath = path
    options.log_severity_level = 3
    for key, value in _SAVE_PACKED_WEIGHTS.items():
        options.add_session_config_entry(key, value)
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _session(path: str, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its arena would keep the memory of the largest batch for good.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Work in small pieces, so that one thread takes over when another loses its core.
    options.add_session_config_entry("session.dynamic_block_base", "4")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
