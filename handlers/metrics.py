"""Lets user code report metrics without depending on Ray."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Literal

log = logging.getLogger("rehost")

Kind = Literal["counter", "gauge", "histogram"]


class Metrics:
    """Writes to the debug log. A replica passes a subclass that exports to Prometheus."""

    def record(self, kind: Kind, name: str, value: float, tags: Mapping[str, str]) -> None:
        log.debug("%s %r = %r %r", kind, name, value, dict(tags))
