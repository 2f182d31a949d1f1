"""What the reconciler knows of the Serve config and of Serve at one moment."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..cluster.state import State
from .records import Key, Revision


@dataclass(frozen=True)
class FileEntry:
    """A model or an endpoint as the Serve config has it."""

    entry: dict[str, Any] = field(repr=False)
    digest: str


@dataclass(frozen=True)
class Build:
    """What an application was built from: a revision by control, or the file's entry by Serve."""

    revision_id: str | None = None
    file_digest: str | None = None
    version: str | None = None

    def is_of(self, revision: Revision) -> bool:
        if self.revision_id or not revision.file_digest:
            return self.revision_id == revision.id
        if revision.outcome == "loading" and revision.via != "file":
            return False  # A reload asks for new replicas, even of the same version.
        return (self.file_digest, self.version) == (revision.file_digest, revision.version)


@dataclass(frozen=True)
class Application:
    """A model's Serve application."""

    state: State
    build: Build | None  # the build that Serve is deploying, or None if it is not built yet
    is_from_file: bool  # whether the Serve config was the last to set it
    has_failed: bool = False  # whether Serve has stopped trying to start that build

    @property
    def is_live(self) -> bool:
        """Whether the application serves its latest build, and no earlier one."""
        return self.state.status in ("ready", "idle") and not self.state.update


@dataclass(frozen=True)
class Observation:
    file: Mapping[Key, FileEntry]
    applications: Mapping[str, Application]  # without those that are being deleted
    deleting: frozenset[str] = frozenset()
    others: frozenset[str] = frozenset()  # the names of applications that are no models
    ingresses: int = 0  # the replicas of the ingress that are serving
    has_ingress_failed: bool = False  # whether Serve has given up on the ingress's last update
    is_only_control: bool = False  # False while an old and a new control overlap during an update
    # Ctrl-C on `serve run` deletes every application while control still runs.
    is_stopping: bool = False

    @property
    def remaining(self) -> set[str]:
        """The models' applications, with those that Serve has not finished deleting."""
        return self.applications.keys() | self.deleting

    def replica_count(self, models: Iterable[str]) -> int:
        """Return the smallest number of running replicas among these models."""
        running = map(self.applications.get, models)
        return min((len(each.state.replicas) if each else 0 for each in running), default=0)
