"""Decodes a script's requests into a `DMatrix`, as the container's `encoder` module did."""

from __future__ import annotations

import math
from typing import Any

from ...codecs import media, text
from ...errors import BadRequest
from ..sagemaker.toolkit import UnsupportedFormatError
from . import boosters, formats, release, rows


class Decoder:
    shifts: bool | None = None  # see `release.shifts_libsvm`
    least_columns = 0  # narrower rows are widened with missing values

    def decode(self, obj: text.Body, content_type: str | None) -> Any:
        return self._matrix(*self._read(obj, content_type))

    def rows(self, body: text.Body, content_type: str | None) -> Any:
        return self._read(body, content_type)[0]

    def csv_to_dmatrix(self, string_like: Any = None, dtype: Any = None, input: Any = None) -> Any:
        """Image 1.3-1 renamed the first parameter to `input`."""
        values, _ = self._read(input or string_like, media.CSV)
        return self._matrix(values if dtype is None else values.astype(dtype), None)

    def libsvm_to_dmatrix(self, string_like: text.Body) -> Any:
        return self.decode(string_like, formats.LIBSVM)

    def recordio_protobuf_to_dmatrix(self, string_like: bytes) -> Any:
        return self.decode(string_like, formats.RECORDIO)

    def _read(self, body: Any, content_type: str | None) -> tuple[Any, list[float] | None]:
        """The rows, and their labels."""
        kind = media.essence(content_type)
        if kind not in formats.NAMES:
            raise UnsupportedFormatError(str(content_type))
        text.require_content(body)
        if kind == media.CSV:
            return rows.from_csv(body, content_type), None
        if kind == formats.RECORDIO:
            return rows.from_recordio(body), None
        if self.shifts:
            return rows.zero_filled(rows.counted_from_one(rows.from_libsvm(body))), None
        found, labels = rows.from_libsvm_file(body)
        # The images agree only if every line has a label followed by every feature from index 0.
        pairs = text.decode(body).count(":")
        if self.shifts is None and not 0 < pairs == found.nnz == math.prod(found.shape):
            raise BadRequest(
                "Image 3.2-0 reads this libsvm otherwise than earlier images: it may count from 1, "
                f"needs no label, and takes absent features for 0. {release.SET_IMAGE}"
            )
        return found, labels

    def _matrix(self, values: Any, labels: list[float] | None) -> Any:
        return boosters.matrix_of(rows.widened(values, self.least_columns), label=labels)


decoder = Decoder()
