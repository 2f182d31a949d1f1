"""Reads an S3 object. An interrupted read resumes at the same offset of the same version."""

from __future__ import annotations

import io
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import aws

_BLOCK = 1 << 16
_RESUME_PAUSES_S = (0, 0.1, 0.2, 0.5, 1)


class Body(io.BufferedIOBase):
    _stream: Any = None

    def __init__(self, get_object: Callable[..., Any], address: str, etag: str | None) -> None:
        self._get, self._address, self._position = get_object, address, 0
        with aws.explained(address):
            reply = self._get(**({"IfMatch": etag} if etag else {}))
        self._stream, self._etag, self._size = reply["Body"], reply["ETag"], reply["ContentLength"]

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        end = self._size if size is None or size < 0 else min(self._position + size, self._size)
        content = io.BytesIO()
        while self._position < end:
            content.write(self.read1(end - self._position))
        return content.getvalue()

    def read1(self, size: int = -1) -> bytes:
        if not size or self._position == self._size:
            return b""
        with aws.explained(self._address):
            for pause_s in _RESUME_PAUSES_S:
                with suppress(*aws.UNREACHABLE):
                    return self._next_block(size)
                time.sleep(pause_s)
            return self._next_block(size)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _next_block(self, size: int) -> bytes:
        """Read one block.

        Blocks are small, since an interrupted block must be read again in full.
        """
        if self._stream is None:
            self._stream = self._get(Range=f"bytes={self._position}-", IfMatch=self._etag)["Body"]
        try:
            block = self._stream.read(size if 0 < size < _BLOCK else _BLOCK)
        except Exception:
            self._hang_up()
            raise
        self._position += len(block)
        return block

    def _hang_up(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None
