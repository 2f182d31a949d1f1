"""SageMaker's RecordIO: frames, each with one protobuf `Record`."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory, text_format

from ..errors import BadRequest
from . import limits

_FRAME, _MAGIC = struct.Struct("<II"), 0xCED7230A
_TENSOR = """message_type {{ name: "{0}"
  field {{ name: "values" number: 1 label: LABEL_REPEATED type: TYPE_{0} }}
  field {{ name: "keys" number: 2 label: LABEL_REPEATED type: TYPE_UINT64 }}
  field {{ name: "shape" number: 3 label: LABEL_REPEATED type: TYPE_UINT64 }} }}
"""
# The schema is built at run time because protoc's output runs only on some releases of protobuf,
# and images pin old ones. `Merged` is a second view of a `Record`. Its `features` field is not
# repeated, so merging many records into it concatenates their tensors.
_SCHEMA = """
name: "rehost_record.proto" package: "rehost" syntax: "proto3"
message_type { name: "Record"
  field { name: "features" number: 1 label: LABEL_REPEATED type_name: "Entry" }
  field { name: "label" number: 2 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Merged" field { name: "features" number: 1 type_name: "Entry" } }
message_type { name: "Entry"
  field { name: "key" number: 1 label: LABEL_REPEATED type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Value" } }
message_type { name: "Value"
  field { name: "float32_tensor" number: 2 type_name: "FLOAT" }
  field { name: "float64_tensor" number: 3 type_name: "DOUBLE" }
  field { name: "int32_tensor" number: 7 type_name: "INT32" } }
""" + "".join(map(_TENSOR.format, ("FLOAT", "DOUBLE", "INT32")))
_FILE = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
_MESSAGES: Any = message_factory.GetMessages([_FILE])
_Record, _Merged = _MESSAGES["rehost.Record"], _MESSAGES["rehost.Merged"]


class Tensors(NamedTuple):
    """The tensors of several rows, concatenated. Their sizes have not been validated yet."""

    values: np.ndarray
    keys: np.ndarray
    # The remaining fields have one element per row.
    value_counts: np.ndarray
    key_counts: np.ndarray
    widths: np.ndarray  # the first dimension of the row's shape, or 0 if it has no shape

    @property
    def is_sparse(self) -> np.ndarray:
        """Whether each row is sparse. An all-zero sparse row has a shape, but no keys or values."""
        return (self.key_counts > 0) | ((self.widths > 0) & (self.value_counts == 0))

    def columns(self) -> np.ndarray:
        """The column of each value."""
        is_sparse, counts = self.is_sparse, self.value_counts
        if (self.key_counts != counts * is_sparse).any():
            raise BadRequest("A sparse row has more keys than values, or fewer.")
        if len(self.keys) == len(self.values):
            return self.keys
        starts = np.repeat(counts.cumsum() - counts, counts)
        found = (np.arange(len(self.values)) - starts).astype(np.uint64)
        found[np.repeat(is_sparse, counts)] = self.keys
        return found


def read(body: bytes) -> Tensors:
    """The tensor under `features["values"]` of each record."""
    body = bytes(body)
    try:
        # A batch transform sends a single record without its frame.
        is_framed = int.from_bytes(body[:4], "little") == _MAGIC
        frames = list(_frames(body)) if is_framed else [body]
        limits.require(len(frames), limits.MAX_ROWS, "rows")
        found = _merged(frames) or _merged([_as_float64_record(frame) for frame in frames])
    except (message.DecodeError, LookupError, ValueError):
        found = None
    if not found:
        raise BadRequest('It is not RecordIO, or a record has no tensor under the key "values".')
    return found


def write(labels: Mapping[str, Any], dtype: str = "float32") -> bytes:
    """Write one record per row of the arrays, with that row of each array in its `label` map."""
    kind, fields, content = np.dtype(dtype).newbyteorder("<"), [], []
    arrays = {key: np.asarray(values, kind) for key, values in labels.items()}
    count = len(next(iter(arrays.values())))
    # Records differ only in their numbers, so they are the rows of one structured array.
    for key, array in arrays.items():
        rows = array.reshape(count, -1)
        prefix = _entry_prefix(key, dtype, rows.shape[1])
        fields += [("", f"V{len(prefix)}"), ("", kind, rows.shape[1:])]
        content += [prefix, rows]
    size = np.dtype(fields).itemsize
    records: Any = np.zeros(count, [("", "V8"), *fields, ("", "u1", (-size % 4,))])
    for name, value in zip(records.dtype.names, [_FRAME.pack(_MAGIC, size), *content]):
        records[name] = value
    return records.tobytes()


@lru_cache(64)
def _entry_prefix(key: str, dtype: str, count: int) -> bytes:
    """Return the serialized bytes of a label entry up to its numbers, which come last in it."""
    record = _Record()
    getattr(record.label.add(key=[key]).value, f"{dtype}_tensor").values.extend([0.0] * count)
    return record.SerializeToString()[: -count * np.dtype(dtype).itemsize]


def _frames(body: bytes) -> Iterator[bytes]:
    offset, end = 0, len(body)
    while offset < end:
        magic, size = _FRAME.unpack_from(body, offset) if offset + 8 <= end else (None, 0)
        if magic != _MAGIC:
            raise BadRequest(f"No RecordIO frame starts at byte {offset}.")
        offset += 8 + size
        if offset > end:
            raise BadRequest("The last record is cut short.")
        yield body[offset - size : offset]
        offset += -size % 4


def _merged(frames: list[bytes]) -> Tensors | None:
    """Concatenate the records' tensors.

    Return None unless each record has only the key "values" and all have the same tensor type.
    """
    merged = _Merged.FromString(frames[0])
    if len(kinds := merged.features.value.ListFields()) != 1:
        return None
    names, tensor = merged.features.key, kinds[0][1]
    values, keys, shapes = tensor.values, tensor.keys, tensor.shape
    ends = [0, 0, 0, 0, len(names), len(values), len(keys), len(shapes)]
    for frame in frames[1:]:
        merged.MergeFromString(frame)
        ends += len(names), len(values), len(keys), len(shapes)
    table = np.array(ends).reshape(-1, 4)
    name_counts, value_counts, key_counts, ranks = (table[1:] - table[:-1]).T
    is_plain = (name_counts == 1).all() and set(names) == {"values"}
    if not (is_plain and len(merged.features.value.ListFields()) == 1):
        return None
    limits.require(len(values), limits.MAX_VALUES, "values")
    widths = np.zeros(len(frames), np.uint64)
    widths[ranks > 0] = np.array(shapes, np.uint64)[table[:-1, 3][ranks > 0]]
    return Tensors(np.array(values), np.array(keys, np.uint64), value_counts, key_counts, widths)


def _as_float64_record(frame: bytes) -> bytes:
    entries = {"".join(entry.key): entry.value for entry in _Record.FromString(frame).features}
    ((_, given),) = entries["values"].ListFields()
    record = _Record()
    tensor = record.features.add(key=["values"]).value.float64_tensor
    for name in ("values", "keys", "shape"):
        getattr(tensor, name).extend(getattr(given, name))
    return record.SerializeToString()
