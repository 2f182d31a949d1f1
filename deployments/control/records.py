"""What the store holds for each name. docs/releases.md describes the format."""

import os
import time
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Kind = Literal["model", "endpoint"]
RevisionOutcome = Literal[
    "loading", "canary", "promoting", "released", "failed", "rolled back", "cancelled"
]

KEPT_REVISIONS = 20


class Step(BaseModel):
    """A canary's share of the requests, and for how long it is watched with that share."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    percent: float = Field(ge=0, le=100)
    wait_s: float = Field(ge=0)


class Revision(BaseModel):
    """One version of a name. Its entry never changes, nor its source's version once it is known."""

    model_config = ConfigDict(extra="forbid")

    number: int = 0
    # An application is tagged with its revision's id, since numbers restart after a removal.
    id: str = Field(default_factory=lambda: os.urandom(8).hex())
    # A model's entry of a Serve config, without its name and import path; or an endpoint's keys.
    entry: dict[str, Any] = Field(repr=False)
    version: str | None = None
    created_at: float = Field(default_factory=time.time)
    key: str | None = None  # the name of the API key that asked for it
    via: str
    # The digest of the Serve config's entry that it was made from. A later deploy has none.
    file_digest: str | None = None
    percent: float | None = None  # its share of the requests while it is a canary
    steps: list[Step] = []  # the remaining steps, after which the canary is promoted
    step_began_at: float | None = None  # None while the canary cannot serve
    rolls_back: bool = False  # whether a canary is rolled back if it fails significantly more often
    label: str | None = None  # a name from its creator, such as a SageMaker endpoint config's
    restores: int | None = None  # the revision that a rollback copied
    outcome: RevisionOutcome = "loading"
    error: str | None = None
    # The HTTP status for protocols whose load call waits for the result.
    error_status: int | None = None
    # True if the store could not keep the entry's secrets, so that only the Serve config has them.
    lacks_secrets: bool = False

    def end(self, outcome: RevisionOutcome) -> None:
        self.outcome = outcome
        self.drop_steps()

    def drop_steps(self) -> None:
        self.steps, self.step_began_at = [], None


class Record(BaseModel):
    """A name, its last revisions, and which of them should be running."""

    model_config = ConfigDict(extra="forbid")

    name: str
    kind: Kind
    revisions: list[Revision] = []  # oldest first
    serving_number: int | None = None
    applied_digest: str | None = None  # the digest of the Serve config's entry as last applied
    is_entry_removed: bool = False  # whether the name was removed after that entry was applied
    # "waiting" is a prune that waits for the rest of its deploy. A record that is "done" is kept
    # while the Serve config lists the name.
    removal: Literal["waiting", "done"] | None = None
    prune_after: list[str] = []  # the ids of the revisions that the prune waits for
    workers: int | None = None  # set through TorchServe's API, and reset by the next release

    @property
    def serving(self) -> Revision | None:
        return self.numbered(self.serving_number)

    @property
    def loading(self) -> Revision | None:
        return self._with_outcome("loading")

    @property
    def canary(self) -> Revision | None:
        """The revision that has a share of the requests, including while it is being promoted."""
        return self._with_outcome("canary", "promoting")

    @property
    def changing(self) -> Revision | None:
        """The revision whose release or promotion is under way. There is at most one."""
        return self._with_outcome("loading", "promoting")

    @property
    def wanted(self) -> Revision | None:
        """The revision that should serve under the name itself, once it has loaded."""
        changing = self.changing
        if changing and (changing.percent is None or changing.outcome == "promoting"):
            return changing
        return self.serving

    @property
    def wanted_canary(self) -> Revision | None:
        loading = self.loading
        return loading if loading and loading.percent is not None else self.canary

    @property
    def follows_file(self) -> bool:
        """Whether the Serve config decides what serves, rather than a later deploy or removal."""
        if self.applied_digest is None or self.is_entry_removed:
            return False
        return self.serving is None or self.serving.file_digest is not None

    @property
    def overrides_file(self) -> bool:
        return self.applied_digest is not None and not self.follows_file

    def numbered(self, number: int | None) -> Revision | None:
        return next((each for each in self.revisions if each.number == number), None)

    def add(self, revision: Revision) -> Revision:
        revision.number = self.revisions[-1].number + 1 if self.revisions else 1
        self.revisions.append(revision)
        self.keep()
        if len(self.revisions) > KEPT_REVISIONS:
            # Repeated failures must not push out the serving revision, the canary or the rollback
            # target.
            needed = [self.serving, self.canary, self.previous()]
            self.revisions.remove(next(each for each in self.revisions if each not in needed))
        return revision

    def previous(self) -> Revision | None:
        """What a rollback returns to: the last good revision that differs from the serving one."""
        serving = self.serving
        for each in reversed(self.revisions):
            if each.outcome != "released":
                continue
            if not serving:
                return each
            is_earlier = each.number < (serving.restores or serving.number)
            if is_earlier and (each.entry, each.version) != (serving.entry, serving.version):
                return each
        return None

    def succeed(self, revision: Revision) -> None:
        """Make a loaded revision the canary or the serving revision."""
        revision.error = None
        if revision.outcome == "loading" and revision.percent is not None:
            if replaced := self.canary:
                replaced.end("cancelled")
            revision.outcome = "canary"
            return
        if revision.restores and (serving := self.serving):
            serving.outcome = "rolled back"
        revision.end("released")
        self.serving_number, self.workers = revision.number, None

    def fail(self, revision: Revision, error: str, status: int = 500) -> None:
        # A canary whose promotion fails still runs, and keeps its share. A canary with steps is
        # ended instead, since its promotion was automatic and nobody may be watching.
        revision.end(
            "canary" if revision.outcome == "promoting" and not revision.steps else "failed"
        )
        revision.error, revision.error_status = error, status

    def cancel_changes(self) -> None:
        """Cancel the loading revision and the canary."""
        for each in filter(None, (self.loading, self.canary)):
            each.end("cancelled")

    def keep(self) -> None:
        self.removal, self.prune_after = None, []

    def remove(self) -> None:
        self.cancel_changes()
        self.serving_number, self.removal, self.prune_after = None, "done", []
        self.is_entry_removed = self.applied_digest is not None

    def _with_outcome(self, *outcomes: RevisionOutcome) -> Revision | None:
        return next((each for each in self.revisions if each.outcome in outcomes), None)


Key = tuple[Kind, str]
Records = dict[Key, Record]
