"""What a contract's `load` is told of the worker around it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...sources.workspace.views import Workspace
from ..jobs import Jobs
from ..metrics import Metrics
from ..planning.archive import Archive


@dataclass(frozen=True)
class Placement:
    """Where a worker runs."""

    name: str
    threads: int
    gpus: int = 0  # how many the replica has; a worker's own is always its device 0
    metrics: Metrics = field(default_factory=Metrics)
    jobs: Jobs = field(default_factory=Jobs)
    job: dict[str, Any] | None = None  # the `Job.spec`, in one of a job's workers

    @property
    def gpu(self) -> bool:
        return self.gpus > 0

    @property
    def device(self) -> str:
        return "cuda:0" if self.gpu else "cpu"


@dataclass(frozen=True)
class LoadInputs:
    """The argument of a contract's `load`."""

    archive: Archive
    script: Path | None
    placement: Placement
    workspace: Workspace
    parsed: dict[str, Any]  # see `Recipe.parsed`
