"""What an ingress sends to control for the history."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .request_log import Event
from .series import Family


@dataclass
class Report:
    """What one process has recorded of one name since its last report."""

    kind: str  # "model" or "endpoint"
    name: str  # for a canary, the name of its model
    revision: int | None
    at: float
    figures: list[Any] | None = None  # see `Figures.as_data`
    events: list[Event] = field(default_factory=list)
    replica: str | None = None  # None if the ingress recorded it
    gauges: dict[str, float] = field(default_factory=dict)

    @cached_property
    def kilobytes(self) -> int:
        """An estimate that errs on the high side."""
        return 2 + len(json.dumps(self.events)) // 1000


@dataclass
class UnknownName:
    name: str
    count: int
    at: float
    # The key and the address of the latest caller.
    key: str | None
    address: str | None


@dataclass
class ReportBatch:
    sender: str
    number: int  # A retry keeps its number, so that it is not counted twice.
    reports: list[Report]
    unknown: list[UnknownName] = field(default_factory=list)
    families: list[Family] | None = None  # the ingress's own metrics, if there are other ingresses
