"""Arrays as JSON, CSV, NPY and NPZ. A request is never unpickled."""

from __future__ import annotations

import io
import math
import zipfile
from typing import Any

import numpy as np

from ..errors import BadRequest
from . import limits, media, tables, text

DECODABLE = (media.JSON, media.CSV, media.NPY, media.NPZ)
ENCODABLE = (media.JSON, media.CSV, media.NPY)


def decode(body: text.Body, content_type: str | None, *, numeric: bool = False) -> Any:
    """Decode a body as the generic toolkit does.

    With `numeric`, JSON and CSV must hold only numbers.
    """
    kind = media.require(content_type, DECODABLE)
    if kind == media.JSON:
        return from_json(body, content_type, numeric=numeric)
    if kind == media.CSV:
        return tables.read_array(body, content_type, numeric=numeric).squeeze()
    raw = body.encode() if isinstance(body, str) else body
    return from_npy(raw) if kind == media.NPY else from_npz(raw)


def encode(value: Any, content_type: str) -> str | bytes:
    kind = media.choose(content_type, ENCODABLE)
    if kind == media.JSON:
        return text.write_json(value)
    return tables.write_array(value) if kind == media.CSV else to_npy(value)


def from_json(
    body: text.Body, content_type: str | None = None, *, numeric: bool = False
) -> np.ndarray:
    content = text.decode(body, content_type)
    value = text.read_json(content)
    try:
        if '"' in content:
            limits.require_text_array(np.array(value, object).ravel())
        array = np.array(value)
        if numeric and array.dtype.kind not in "biuf":
            array = array.astype(np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        wanted = "a list of numbers" if numeric else "a list"
        raise BadRequest(
            f"The JSON must be {wanted}, or nested lists of equal length: {str(error)[:200]}"
        ) from None
    if numeric and not array.size:
        raise BadRequest("The JSON holds no values.")
    return array


def from_npy(body: bytes | bytearray) -> np.ndarray:
    text.require_content(body)
    stream = io.BytesIO(body)
    _check_npy_header(stream, len(body))
    stream.seek(0)
    return np.load(stream, allow_pickle=False)


def from_npz(body: bytes | bytearray) -> Any:
    """A SciPy sparse matrix, which is what the toolkits mean by NPZ."""
    import scipy.sparse

    text.require_content(body)
    try:
        check_npz(body)
        matrix: Any = scipy.sparse.load_npz(io.BytesIO(body))
        limits.require(math.prod(matrix.shape[:-1]), limits.MAX_ROWS, "rows")
        limits.require(matrix.shape[-1], limits.MAX_COLUMNS, "columns")
        if hasattr(matrix, "check_format"):
            matrix.check_format()  # Indices out of range would crash native code.
        return matrix
    except BadRequest:
        raise
    except Exception as error:
        raise BadRequest(
            f"The body is not a sparse matrix as scipy.sparse.save_npz writes it: {error}"
        ) from None


def check_npz(body: bytes | bytearray) -> None:
    with zipfile.ZipFile(io.BytesIO(body)) as zipped:
        inflated = sum(member.file_size for member in zipped.infolist())
        limits.require(inflated, limits.MAX_BYTES, "bytes")
        for member in zipped.infolist():
            with zipped.open(member) as stream:
                _check_npy_header(stream, member.file_size)


def dense(value: Any) -> np.ndarray:
    if not hasattr(value, "toarray"):
        return value
    limits.require(math.prod(value.shape) * value.dtype.itemsize, limits.MAX_BYTES, "bytes")
    return value.toarray()


def to_npy(value: Any) -> bytes:
    out = io.BytesIO()
    np.save(out, value)
    return out.getvalue()


def _check_npy_header(stream: Any, size: int) -> None:
    """Validate the header first, because numpy allocates the size it claims before reading data."""
    npy = np.lib.format
    try:
        major, _ = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except Exception as error:
        raise BadRequest(f"The body is not an NPY file as numpy.save writes it: {error}") from None
    if dtype.hasobject:
        raise BadRequest(
            "The NPY body holds pickled objects, which are refused. Send plain values."
        )
    if 0 in shape:  # An empty array takes no bytes, but can still claim a huge number of rows.
        limits.require(math.prod(filter(None, shape)), limits.MAX_ROWS, "rows")
    claimed = math.prod(shape) * max(dtype.itemsize, 1)
    if min(shape, default=0) < 0 or claimed > size - stream.tell():
        raise BadRequest(
            f"The NPY header claims {claimed:,} bytes of data, but the body's size limits it to "
            f"{size - stream.tell():,}."
        )
