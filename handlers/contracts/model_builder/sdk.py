"""Stand-ins for the classes of SageMaker SDK 2 and 3 that serve.pkl refers to."""

from __future__ import annotations

import csv
import io
from typing import IO, Any

import numpy as np

from ...codecs import arrays, tables, text
from ...errors import BadRequest
from ...worker.imports import Modules
from ..container.partial import Partial


class InferenceSpec:
    """The base of the user's spec. None from a hook means "unchanged"."""

    def preprocess(self, input_data: Any) -> Any:
        return None

    def postprocess(self, predictions: Any) -> Any:
        return None

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        return None

    def get_model(self) -> None:
        return None


class CustomPayloadTranslator:
    serialize_payload_to_bytes: Any
    deserialize_payload_from_stream: Any
    CONTENT_TYPE = property(lambda self: self._content_type)
    ACCEPT = property(lambda self: self._accept_type)

    def __init__(
        self, content_type: str = "application/custom", accept_type: str = "application/custom"
    ) -> None:
        self._content_type, self._accept_type = content_type, accept_type

    def serialize(self, payload: Any, content_type: str | None = None) -> bytes:
        return self.serialize_payload_to_bytes(payload)

    def deserialize(self, stream: IO[bytes], content_type: str | None = None) -> Any:
        return self.deserialize_payload_from_stream(stream)


class SchemaBuilder(Partial):
    """Holds only attributes: the samples, and a codec or translator for each direction."""


class Framework:
    def __init__(self, value: str) -> None:
        self.value = value


class DeserializerWrapper:
    _deserializer: Any
    _accept: Any

    def deserialize(self, stream: IO[bytes], content_type: str | None = None) -> Any:
        return self._deserializer.deserialize(stream, self._accept[0])


class JSONDeserializer:
    def deserialize(self, stream: IO[bytes], content_type: str | None = None) -> Any:
        return text.read_json(stream.read())


class NumpyDeserializer:
    def deserialize(self, stream: IO[bytes], content_type: str | None = None) -> Any:
        return arrays.from_npy(stream.read())


class TorchTensorDeserializer:
    def deserialize(self, stream: IO[bytes], content_type: str | None = None) -> Any:
        import torch

        return torch.from_numpy(arrays.from_npy(stream.read()))


class StringDeserializer:
    def deserialize(self, stream: IO[bytes], content_type: str | None = None) -> Any:
        return text.decode(stream.read())


class BytesDeserializer:
    def deserialize(self, stream: IO[bytes], content_type: str | None = None) -> Any:
        return stream.read()


class PandasDeserializer:
    def deserialize(self, stream: IO[bytes], content_type: str | None = None) -> Any:
        import pandas

        table = tables.rows(stream.read(), None)
        tables.require_even(table)
        if len(table) < 2:
            raise BadRequest("The CSV needs a header line and at least one row.")
        return pandas.read_csv(io.StringIO(tables.write_rows(cells for _, cells in table)))


class JSONSerializer:
    def serialize(self, data: Any) -> str | bytes:
        return data.read() if hasattr(data, "read") else text.write_json(data)


class NumpySerializer:
    dtype = None

    def serialize(self, data: Any) -> bytes:
        if hasattr(data, "read"):
            return data.read()
        data = data.detach().cpu() if hasattr(data, "detach") else data
        array = np.asarray(data, self.dtype if isinstance(data, list) else None)
        if not array.size:
            raise ValueError("the prediction is an empty array")
        return arrays.to_npy(array)


class StringSerializer:
    def serialize(self, data: Any) -> bytes:
        if not isinstance(data, str):
            raise TypeError(
                f"the schema promises text, but the prediction is a {type(data).__name__}"
            )
        return data.encode()


class DataSerializer:
    def serialize(self, data: Any) -> bytes:
        data = data.get("data", data) if isinstance(data, dict) else data
        # The SDK opens a string result as a file path. rehost does not, because a caller could then
        # read files through the model.
        if not isinstance(data, (bytes, bytearray, str)):
            raise TypeError(
                f"the schema promises bytes, but the prediction is a {type(data).__name__}"
            )
        return text.as_bytes(data)


class CSVSerializer:
    def serialize(self, data: Any) -> str | bytes:
        if hasattr(data, "read"):
            return data.read()
        if hasattr(data, "columns"):
            return data.to_csv(header=False, index=False)
        # A list of strings is one column, and any other flat sequence is one row.
        has_rows = hasattr(data, "__setitem__") and hasattr(next(iter(data), None), "__iter__")
        return "\n".join(map(_csv_row, data if has_rows else [data]))


def _csv_row(cells: Any) -> str:
    if isinstance(cells, str):
        return cells
    row = io.StringIO()
    csv.writer(row).writerow(cells.ravel() if isinstance(cells, np.ndarray) else cells)
    return row.getvalue().rstrip("\r\n")


def _named(*classes: type, **aliases: type) -> dict[str, type]:
    return {**{cls.__name__: cls for cls in classes}, **aliases}


_SERIALIZERS = _named(
    JSONSerializer, NumpySerializer, StringSerializer, DataSerializer, CSVSerializer,
    TorchTensorSerializer=NumpySerializer,
)  # fmt: skip
_DESERIALIZERS = _named(
    JSONDeserializer, NumpyDeserializer, TorchTensorDeserializer,
    StringDeserializer, BytesDeserializer, PandasDeserializer,
)  # fmt: skip
MODULES: Modules = {
    "sagemaker.serve": _named(InferenceSpec, SchemaBuilder, CustomPayloadTranslator),
    "sagemaker.serve.spec.inference_spec": _named(InferenceSpec),
    "sagemaker.serve.marshalling.custom_payload_translator": _named(CustomPayloadTranslator),
    "sagemaker.serve.builder.schema_builder": _named(
        SchemaBuilder,
        DeserializerWrapper,
        JSONSerializerWrapper=JSONSerializer,
        CSVSerializerWrapper=CSVSerializer,
    ),
    "sagemaker.serve.constants": _named(Framework),
    "sagemaker.base_serializers": _SERIALIZERS,
    "sagemaker.base_deserializers": _DESERIALIZERS,
    "sagemaker.core.serializers.base": _SERIALIZERS,
    "sagemaker.core.deserializers.base": _DESERIALIZERS,
}
