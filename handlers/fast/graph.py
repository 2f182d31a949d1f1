"""An encoder's layers as one ONNX Runtime graph over packed tokens, for a CPU.

Its matrix kernels are the quickest of those tried, above all for few tokens, and unlike oneDNN's
they are not compiled and kept for each new number of tokens.
"""

import tempfile
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import numpy
import torch
from torch import Tensor

from .layouts import Parts

_SAVE_PACKED_WEIGHTS = {
    "session.optimized_model_external_initializers_file_name": "weights",
    "session.save_external_prepacked_constant_initializers": "1",
}
_ACTIVATIONS = {
    "GELUActivation": "Gelu",
    "NewGELUActivation": 'Gelu <approximate = "tanh">',
    "ReLU": "Relu",
}

# `asking` picks the tokens whose last output is wanted, and `heard` those that others attend to.
# With a mask in its place, attention would hold the square of a sequence's length in memory.
_GRAPH = """
<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>
encoder (
    float[tokens, {width}] x0, int64[rows] lengths,
    int64[asked] asking, int64[rows] asking_lengths, int64[keys] heard, int64[rows] heard_lengths
) => (float[asked, {width}] x{depth}) {{
    first = Constant <value_ints = [0]> ()
    {layers}
}}
"""
# Each @ becomes the layer's number.
_LAYER = """
    in@ = {pick}
    from@ = Gather (x@, heard)
    q@ = Gemm <transB = 1> (in@, query_weight@, query_bias@)
    k@ = Gemm <transB = 1> (from@, key_weight@, key_bias@)
    v@ = Gemm <transB = 1> (from@, value_weight@, value_bias@)
    qs@ = SplitToSequence (q@, {query_lengths})
    ks@ = SplitToSequence (k@, heard_lengths)
    vs@ = SplitToSequence (v@, heard_lengths)
    pieces@ = SequenceMap (qs@, ks@, vs@) <body = attend@ (
        float[a, {width}] qi@, float[n, {width}] ki@, float[n, {width}] vi@
    ) => (float[a, {width}] piece@) {{
        qb@ = Unsqueeze (qi@, first)
        kb@ = Unsqueeze (ki@, first)
        vb@ = Unsqueeze (vi@, first)
        ob@ = com.microsoft.MultiHeadAttention <num_heads = {heads}> (qb@, kb@, vb@)
        piece@ = Squeeze (ob@, first)
    }}>
    attended@ = ConcatFromSequence <axis = 0> (pieces@)
    merged@ = Gemm <transB = 1> (attended@, merge_weight@, merge_bias@)
    sum@ = Add (merged@, in@)
    normal@ = LayerNormalization <epsilon = {attention_eps:e}>
        (sum@, attention_norm_weight@, attention_norm_bias@)
    wide@ = Gemm <transB = 1> (normal@, expand_weight@, expand_bias@)
    active@ = {activation} (wide@)
    narrow@ = Gemm <transB = 1> (active@, contract_weight@, contract_bias@)
    total@ = Add (narrow@, normal@)
    x{next} = LayerNormalization <epsilon = {output_eps:e}>
        (total@, output_norm_weight@, output_norm_bias@)
"""


def suits(layers: Sequence[Parts]) -> bool:
    return all(
        parts.query.weight.device.type == "cpu" and type(parts.activation).__name__ in _ACTIVATIONS
        for parts in layers
    )


class GraphLayers:
    """Runs on all of torch's threads, or on half of them when it is called in a lane."""

    def __init__(self, layers: Sequence[Parts], heads: int) -> None:
        self._threads = torch.get_num_threads()
        self._halves: SimpleQueue[Any] = SimpleQueue()
        # A session's threads are fixed. These map the weights from one file, and so hold them once.
        with tempfile.TemporaryDirectory(prefix="rehost-graph-") as folder:
            _write(layers, heads, path := f"{folder}/encoder.onnx")
            self._whole = _session(path, self._threads)
            for _ in range(0 if self._threads % 2 else 2):
                self._halves.put(_session(path, self._threads // 2))

    def __call__(
        self, tokens: Tensor, lengths: list[int], masks: Sequence[Tensor | None], first_only: bool
    ) -> Tensor:
        starts = numpy.cumsum([0, *lengths[:-1]])
        heard = [
            start + (numpy.arange(length) if mask is None else mask.numpy().nonzero()[0])
            for start, length, mask in zip(starts, lengths, masks, strict=True)
        ]
        inputs = {
            "x0": tokens.numpy(),
            "lengths": numpy.array(lengths),
            "asking": starts if first_only else numpy.arange(len(tokens)),
            "asking_lengths": numpy.array([1] * len(lengths) if first_only else lengths),
            "heard": numpy.concatenate(heard),
            "heard_lengths": numpy.array([len(each) for each in heard]),
        }
        if 2 * torch.get_num_threads() != self._threads:
            return torch.from_numpy(self._whole.run(None, inputs)[0])
        session = self._halves.get()
        try:
            return torch.from_numpy(session.run(None, inputs)[0])
        finally:
            self._halves.put(session)


def _write(layers: Sequence[Parts], heads: int, path: str) -> None:
    import onnx.parser
    import onnxruntime

    width = len(layers[0].query.bias)
    text = "".join(
        _layer(parts, number, number == len(layers) - 1, heads, width)
        for number, parts in enumerate(layers)
    )
    model = onnx.parser.parse_model(_GRAPH.format(width=width, depth=len(layers), layers=text))
    weights = {
        f"{role}_{kind}{number}": weight.detach().contiguous().numpy()
        for number, parts in enumerate(layers)
        for role, part in parts._asdict().items()
        for kind, weight in (part.named_parameters() if role != "activation" else ())
    }
    for name, weight in weights.items():
        model.graph.initializer.add(
            name=name,
            dims=weight.shape,
            data_type=onnx.TensorProto.FLOAT,
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[{"key": "location", "value": "given"}],
        )
    options = onnxruntime.SessionOptions()
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in weights.values()]
    options.add_external_initializers(list(weights), values)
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


def _layer(parts: Parts, number: int, is_last: bool, heads: int, width: int) -> str:
    return _LAYER.format(
        pick="Gather (x@, asking)" if is_last else "Identity (x@)",
        query_lengths="asking_lengths" if is_last else "lengths",
        activation=_ACTIVATIONS[type(parts.activation).__name__],
        attention_eps=parts.attention_norm.eps,
        output_eps=parts.output_norm.eps,
        heads=heads,
        width=width,
        next=number + 1,
    ).replace("@", str(number))
