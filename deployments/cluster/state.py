"""What is known of a model from outside its replicas."""

from dataclasses import dataclass
from typing import Literal

from .model_info import ModelInfo

Status = Literal["loading", "ready", "idle", "failed"]


@dataclass(frozen=True)
class State:
    name: str
    status: Status
    info: ModelInfo
    replicas: frozenset[str] = frozenset()
    route_prefix: str | None = None
    error: str | None = None
    waiting_for: str | None = None
    settled: bool = True  # False while Serve is changing it
    update: Literal["in progress", "failed"] | None = None  # while an earlier version serves
    is_loading: bool = False  # whether a replica has its node, and is starting there
