"""The content types of the XGBoost container."""

from __future__ import annotations

import re
from functools import lru_cache

from ...codecs import media
from ...errors import UnsupportedContentType

LIBSVM, X_LIBSVM, RECORDIO = "text/libsvm", "text/x-libsvm", media.RECORDIO
NAMES = {media.CSV: "csv", LIBSVM: "libsvm", X_LIBSVM: "libsvm", RECORDIO: "recordio-protobuf"}


@lru_cache(256)
def of(content_type: str | None) -> str:
    """The format's short name, which the algorithm also takes as a content type."""
    kind = media.essence(content_type) or "libsvm"
    if re.search(r";\s*label_size\s*=(?!\s*1\s*(;|$))", content_type or "", re.IGNORECASE):
        raise UnsupportedContentType("label_size in Content-Type must be 1, or be left out.")
    if kind not in (*NAMES, *NAMES.values()):
        raise UnsupportedContentType(f"{kind} is not an accepted ContentType: {', '.join(NAMES)}.")
    return NAMES.get(kind, kind)
