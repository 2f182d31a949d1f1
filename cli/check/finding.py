"""What `check` has learnt of one model."""

from dataclasses import dataclass, field
from typing import Any

from ...configs import ModelArgs
from ...handlers.planning.planner import Fetched


@dataclass
class Finding:
    args: ModelArgs
    name: str = ""
    route_prefix: str | None = None
    model: Fetched | None = None
    endpoint: dict[str, Any] | None = None  # its entry under the ingress's `endpoints`, if any
    is_unsupported: bool = False  # whether no setting could fix the problem
    is_model: bool = True  # False for an entry that is only an endpoint
    facts: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # each stops the model from serving
    warnings: list[str] = field(default_factory=list)
