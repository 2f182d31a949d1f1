"""What is known of a model from outside its replicas."""

from dataclasses import dataclass
from typing import Literal

from .model_info import ModelInfo

Status = Literal["loading", "ready", "idle", "failed"]

_CANARY = "@canary"


@dataclass(frozen=True)
class State:
    name: str
    status: Status
    info: ModelInfo
    replicas: frozenset[str] = frozenset()
    route_prefix: str | None = None
    error: str | None = None
    waiting_for: str | None = None
    settled: bool = True  # False while Serve is changing the model
    update: Literal["in progress", "failed"] | None = None  # set while an earlier version serves
    is_loading: bool = False  # whether a replica has its node, and is starting there
    wanted_replicas: int = 0
    revision: int | None = None  # None for a model that control does not manage
    overrides_file: bool = False


def canary_of(name: str) -> str:
    """The name of the Serve application that runs a model's canary."""
    return name + _CANARY


def is_canary(application: str) -> bool:
    return application.endswith(_CANARY)


def model_of(application: str) -> str:
    return application.removesuffix(_CANARY)
