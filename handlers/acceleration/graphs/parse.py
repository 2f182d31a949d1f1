"""A program that turns a graph in ONNX's text syntax into a model whose weights are given later.

It reads the text and the weights' shapes as JSON, and writes the serialized model.
"""

import json
import sys

_HEADER = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>'


def main() -> None:
    import onnx.parser

    graph, shapes = json.load(sys.stdin)
    model = onnx.parser.parse_model(_HEADER + graph)
    for name, shape in shapes.items():
        model.graph.initializer.add(
            name=name,
            dims=shape,
            data_type=onnx.TensorProto.FLOAT,
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[{"key": "location", "value": "given"}],
        )
    sys.stdout.buffer.write(model.SerializeToString())


if __name__ == "__main__":
    main()
