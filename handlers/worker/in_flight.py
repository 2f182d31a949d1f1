"""The requests that this worker is answering, for guards that run deep inside a library."""

from __future__ import annotations

from ..interface import Request
from ..planning.archive import Options

# Guards check every request, since a batch or a script's thread may act for any of them.
requests: dict[int, Request] = {}  # by `id`
options: Options | None = None  # of the loaded model
