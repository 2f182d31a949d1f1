"""Decodes a request body into rows, and checks their width and that all values are finite."""

from __future__ import annotations

import re
from array import array
from typing import Any

import numpy as np
import orjson

from ...codecs import limits, media, recordio, tables, text
from ...codecs.recordio import Tensors
from ...errors import BadRequest
from ...worker.imports import rarely_collecting
from .rows import Rows, Sparse, ends_of, values_of

TYPES = (media.JSON, media.JSON_LINES, media.RECORDIO, media.CSV)

_LABEL_SIZE = re.compile(r";\s*label_size\s*=\s*(\d{1,9})\b", re.IGNORECASE)
_ROW_FORMS = (
    'A dense row is {"features": [1.5, 2]}, and a sparse one {"data": {"features": {"keys": [3], '
    '"values": [1.5], "shape": [10]}}}.'
)


def read(body: bytes, kind: str, content_type: str, features: int) -> Rows:
    text.require_content(body)
    # A large body creates many lists and no cycles. Letting the garbage collector scan them would
    # double the decoding time.
    with np.errstate(over="ignore"), rarely_collecting():
        if kind == media.CSV:
            table = tables.read_numbers(body, content_type, ";\t").astype(np.float32)
            rows = _without_labels(table, content_type)
            _require_width(0, rows.shape[1], features)
        elif kind == media.RECORDIO:
            rows = _validated_rows(recordio.read(body), features)
        else:
            rows = _of_instances(_instances(body, kind, content_type), features)
    if not np.isfinite(values_of(rows)).all():
        raise BadRequest(
            "A value is missing, NaN, infinite or too large for float32. Send a number for every "
            "feature, with no separator at the end of a line."
        )
    return rows


def _without_labels(table: np.ndarray, content_type: str) -> np.ndarray:
    stated = _LABEL_SIZE.search(content_type)
    return table[:, int(stated[1]) :] if stated else table


def _instances(body: bytes, kind: str, content_type: str) -> list[Any]:
    content = text.decode(body, content_type)
    limits.require_values(content, ",[{:\n")
    if kind == media.JSON_LINES:
        return [_parsed(line) for line in content.split("\n") if line.strip()]
    request = _parsed(content)
    if not (isinstance(request, dict) and isinstance(request.get("instances"), list)):
        raise BadRequest(f'The JSON must be {{"instances": [ROW, ...]}}. {_ROW_FORMS}')
    _refuse_configuration(request)
    return request["instances"]


def _parsed(content: str) -> Any:
    try:
        return orjson.loads(content)
    except ValueError:  # The standard parser also accepts NaN, and words the error for the caller.
        return text.read_json(content)


def _refuse_configuration(holder: dict[str, Any]) -> None:
    if holder.get("configuration"):
        raise BadRequest('This algorithm has no parameters to set in "configuration". Remove it.')


def _of_instances(instances: list[Any], features: int) -> Rows:
    if not instances:
        raise BadRequest("The request has no rows.")
    # Unlike numpy, `array` rejects a string, null or nested list in place of a number.
    values, keys, sizes = array("f"), array("Q"), array("Q")
    for number, instance in enumerate(instances, 1):
        try:
            _refuse_configuration(instance)
            tensor = (instance if "features" in instance else instance["data"])["features"]
            if type(tensor) is list:
                values.fromlist(tensor)
                sizes.fromlist([len(tensor), 0, 0])
            else:
                own_values, own_keys = tensor["values"], tensor.get("keys", [])
                values.fromlist(own_values)
                keys.fromlist(own_keys)
                sizes.fromlist([len(own_values), len(own_keys), (tensor.get("shape") or [0])[0]])
        except (LookupError, TypeError, AttributeError, OverflowError):
            raise BadRequest(f"Row {number} is not a row of numbers. {_ROW_FORMS}") from None
    if not keys and sizes[::3].count(features) == len(instances):
        return np.frombuffer(values, np.float32).reshape(-1, features)
    table = np.array(sizes, np.uint64).reshape(-1, 3)
    value_counts, key_counts = table[:, :2].astype(np.int64).T
    found = Tensors(np.array(values), np.array(keys), value_counts, key_counts, table[:, 2])
    return _validated_rows(found, features)


def _validated_rows(found: Tensors, features: int) -> Rows:
    values, counts = found.values.astype(np.float32, copy=False), found.value_counts
    if not len(found.keys) and (counts == features).all():
        return values.reshape(-1, features)
    stated = np.where(found.widths > 0, found.widths, np.uint64(features))
    widths = np.where(found.is_sparse, stated, counts.astype(np.uint64))
    first_wrong = int((widths != features).argmax())
    _require_width(first_wrong, int(widths[first_wrong]), features)
    columns = found.columns()
    if (largest := int(columns.max(initial=0))) >= features:
        raise BadRequest(f"A key is {largest}, and the model's are from 0 to {features - 1}.")
    columns = columns.astype(np.int64)
    places = np.repeat(np.arange(len(counts)) * features, counts) + columns
    if (places[1:] <= places[:-1]).any():
        order = places.argsort()
        if not np.diff(places[order]).all():
            raise BadRequest("A sparse row has the same key twice.")
        values, columns = values[order], columns[order]
    return Sparse(values, columns, ends_of(counts))


def _require_width(row: int, width: int, features: int) -> None:
    if width != features:
        raise BadRequest(
            f"Row {row + 1} has {width} features, and the model has {features}. Send every feature "
            "and no label."
        )
