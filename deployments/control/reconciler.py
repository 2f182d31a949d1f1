"""Compares the records with Serve, notes how releases have ended, and makes Serve match.

Each step starts from the records and from Serve's status, so if a reconciler is killed at any
point, the next one continues its work. This module does not import Ray.
"""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ...handlers import RequestError
from ...handlers.errors import as_request_error
from ..cluster.model_info import salvaged
from ..cluster.state import canary_of
from . import endpoints, following
from .canaries import Canaries
from .comparison import Tally
from .ledger import Ledger
from .observation import Application, Observation
from .records import Record, Revision

log = logging.getLogger("rehost")

# `load_timeout_s` covers only the model. This allows for Ray to start its processes.
_START_S = 30
# Serve shows a new build only after the next turn of its own loop.
_SHOWN_WITHIN_S = 15
# After this long, every ingress has stopped sending requests to an unwanted application.
_DELETE_AFTER_S = 1
_FIRST_RETRY_S, _LAST_RETRY_S = 30, 600

_LACKS_SECRETS = (
    "The store did not keep its variables, since REHOST_STATE_KEY was not set. Deploy it again."
)
_INTERRUPTED = "The server stopped before it had loaded. Try again."


@dataclass(frozen=True)
class Planned:
    version: str | None
    plan: Any


class Serve(Protocol):
    def plan(self, revision: Revision) -> Future[Planned]:
        """Fetches and examines the revision's source. Cancelling the future stops that."""
        ...

    def run(self, name: str, revision: Revision, planned: Planned, replicas: int) -> None: ...

    def delete(self, name: str) -> None: ...


@dataclass
class _Attempt:
    """The work of bringing one application to one revision."""

    revision_id: str
    began_at: float
    planning: Future[Planned] | None = None
    ran_at: float | None = None
    # Only a revision that has served is tried again.
    failures: int = 0
    retry_at: float | None = None
    error: str | None = None


class Reconciler:
    def __init__(
        self,
        ledger: Ledger,
        serve: Serve,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self._ledger, self._serve, self._clock = ledger, serve, clock
        self._canaries = Canaries(clock, wall_clock)
        self._attempts: dict[str, _Attempt] = {}  # by application
        self._unwanted_since: dict[str, float] = {}
        self._has_stepped = False
        self._waiting_since: dict[str, float] = {}  # by endpoint
        self._in_use_until: dict[str, float] = {}  # by pipeline stage
        self._stages: dict[str, float] = {}  # `pipeline_stages` as of the previous step
        self.waiting_endpoints: dict[str, str] = {}

    @property
    def is_busy(self) -> bool:
        """Whether a step is due soon, whatever Serve shows."""
        return bool(self._unwanted_since) or any(
            each.planning or each.ran_at is not None for each in self._attempts.values()
        )

    @property
    def is_waiting(self) -> bool:
        """Whether a timer is running: for a release, a prune, or the retry of a failed start."""
        is_retrying = any(each.retry_at is not None for each in self._attempts.values())
        return (
            is_retrying
            or self._canaries.is_waiting
            or any(
                each.changing or each.removal == "waiting" for each in self._ledger.records.values()
            )
        )

    @property
    def due_in_s(self) -> float:
        """The time until a canary's step ends."""
        return self._canaries.due_in_s(self._ledger.records)

    def count(self, tallies: list[Tally]) -> bool:
        """Takes an ingress's counts. Returns whether the next step will roll a canary back."""
        return self._canaries.count(self._ledger.records, tallies)

    def error_of(self, application: str) -> str | None:
        """Why a revision that once served cannot be started again."""
        return attempt.error if (attempt := self._attempts.get(application)) else None

    def step(self, seen: Observation) -> None:
        if seen.is_stopping or not self._ledger.is_loaded:
            return
        if not self._has_stepped:
            self._has_stepped = True
            self._end_interrupted(seen)
        self._follow_file(seen)
        for name, record, revision in self._wanted():
            self._judge(name, record, revision, seen.applications.get(name))
        if self.may_act(seen):
            blocker = partial(self._canary_blocker, seen)
            self._canaries.step(self._ledger.records, blocker, self._load_limit_s)
        self._settle_endpoints(seen)
        # Serve changes only after the store, so that no release runs without its record.
        self._ledger.save()
        if self.may_act(seen):
            self._act(seen)
            self._ledger.save()

    def may_act(self, seen: Observation) -> bool:
        """Return whether this control may change Serve, which only one control per cluster may do.

        A cluster's only control needs no lock, since the store may be read-only, or locked by the
        cluster that KubeRay is replacing with this one.
        """
        return self._ledger.is_owner or (self._ledger.may_lock and seen.is_only_control)

    def _settle_endpoints(self, seen: Observation) -> None:
        records, now = self._ledger.records, self._clock()
        for name, seconds in [*self._stages.items(), *endpoints.pipeline_stages(records).items()]:
            self._in_use_until[name] = max(now + seconds, self._in_use_until.get(name, 0))
        self._in_use_until = {name: end for name, end in self._in_use_until.items() if end > now}
        waiting = endpoints.settle(records, lambda name: self._blocker(name, seen))
        self._waiting_since = {name: self._waiting_since.get(name, now) for name in waiting}
        for name, since in self._waiting_since.items():
            # A model of the Serve config may wait forever for a node, but a deploy must time out.
            record = records["endpoint", name]
            revision = record.changing
            if (
                revision
                and not revision.file_digest
                and now - since > self._load_limit_s(record, revision)
            ):
                record.fail(revision, f"It waited longer than load_timeout_s. {waiting[name]}")
        self.waiting_endpoints = waiting
        endpoints.finish_prunes(records, self._in_use_until)
        self._stages = endpoints.pipeline_stages(records)

    def _load_limit_s(self, record: Record, revision: Revision) -> float:
        """Return how long a revision may take to load.

        An endpoint gets longer than its models, so that they time out first.
        """
        if record.kind == "endpoint":
            return endpoints.load_timeout_s(self._ledger.records, record.name) + 2 * _START_S
        return salvaged(revision.entry.get("args", {})).load_timeout_s + _START_S

    def _end_interrupted(self, seen: Observation) -> None:
        """End the releases that a restart interrupted, so that callers do not wait for them."""
        for (kind, name), record in self._ledger.records.items():
            revision, app = record.changing, seen.applications.get(name)
            if kind == "model" and record.serving and revision and revision is record.wanted:
                is_new_server = not app or (app.is_from_file and app.state.status == "loading")
                if is_new_server and revision.steps:
                    revision.outcome = "canary"  # Its steps promote it again once it serves.
                elif is_new_server and revision.via != "file":
                    record.fail(revision, _INTERRUPTED)

    def _follow_file(self, seen: Observation) -> None:
        records = self._ledger.records
        for key in seen.file.keys() - records.keys():
            if not self._ledger.why_unknown(key):
                records[key] = Record(kind=key[0], name=key[1])
        for key, record in records.items():
            following.follow(record, listed := seen.file.get(key))
            if listed and record.kind == "model" and record.name in seen.applications:
                following.note_build(record, listed, seen.applications[record.name])

    def _wanted(self) -> Iterator[tuple[str, Record, Revision]]:
        """Each application that should exist, with what it should run."""
        for (kind, name), record in self._ledger.records.items():
            if kind == "model" and (revision := record.wanted):
                yield name, record, revision
            if kind == "model" and (revision := record.wanted_canary):
                yield canary_of(name), record, revision

    def _judge(
        self, name: str, record: Record, revision: Revision, app: Application | None
    ) -> None:
        """Ends a release that has loaded, failed or run out of time."""
        attempt = self._attempt(name, revision)
        is_built = bool(app and app.build and app.build.is_of(revision))
        if app and is_built and app.is_live:
            attempt.failures, attempt.retry_at, attempt.error = 0, None, None
        elif attempt.planning and attempt.planning.done():
            if error := attempt.planning.exception():
                self._failed(name, record, revision, as_request_error(error))
                return
            revision.version = attempt.planning.result().version
        if not app or not self._is_releasing_in(name, record, revision):
            return
        is_left_to_serve = revision.via == "file" and app.is_from_file
        if is_built and app.is_live:
            record.succeed(revision)
            log.info("%s: revision %d has loaded.", record.name, revision.number)
        elif app.has_failed and (is_built or (is_left_to_serve and not app.build)):
            cause = app.state.error or "Its replicas did not start."
            status = 507 if "MemoryError" in cause else 500
            self._failed(name, record, revision, RequestError(cause, status))

    def _failed(self, name: str, record: Record, revision: Revision, error: RequestError) -> None:
        attempt = self._attempt(name, revision)
        _stop(attempt)
        log.error("%s: revision %d failed. %s", record.name, revision.number, error.message)
        if self._is_releasing_in(name, record, revision):
            record.fail(revision, error.message, error.status)
            del self._attempts[name]
        else:
            pause = min(_FIRST_RETRY_S * 2**attempt.failures, _LAST_RETRY_S)
            attempt.failures, attempt.error = min(attempt.failures + 1, 16), error.message
            attempt.retry_at = self._clock() + pause

    @staticmethod
    def _is_releasing_in(name: str, record: Record, revision: Revision) -> bool:
        """Return whether the revision's release or promotion is in progress in this application."""
        is_promoted_here = revision.outcome == "promoting" and name == record.name
        return revision.outcome == "loading" or is_promoted_here

    def _act(self, seen: Observation) -> None:
        wanted = list(self._wanted())
        for name, record, revision in wanted:
            app = seen.applications.get(name)
            if name in seen.others:
                if not self._attempt(name, revision).error:
                    taken = RequestError(f"Another application has the name {name!r}.", 409)
                    self._failed(name, record, revision, taken)
            elif error := self._overdue(name, record, revision, app):
                self._failed(name, record, revision, error)
            else:
                self._converge(name, record, revision, app)
        names = {name for name, _, _ in wanted}
        for name in self._attempts.keys() - names:
            _stop(self._attempts.pop(name))
        self._delete_unwanted(seen, names)

    def _overdue(
        self, name: str, record: Record, revision: Revision, app: Application | None
    ) -> RequestError | None:
        # The Serve config's first revision never times out, since there is none to fall back on.
        is_first_of_file = revision.via == "file" and not record.serving
        if is_first_of_file or not self._is_releasing_in(name, record, revision):
            return None
        if self._clock() - self._attempt(name, revision).began_at < self._load_limit_s(
            record, revision
        ):
            return None
        limit_s = salvaged(revision.entry.get("args", {})).load_timeout_s
        cause = progress(record, app) or (app and app.state.error) or ""
        message = f"It did not load within load_timeout_s ({limit_s:g} s). {cause}"
        return RequestError(message.strip(), 504)

    def _converge(
        self, name: str, record: Record, revision: Revision, app: Application | None
    ) -> None:
        attempt, now = self._attempt(name, revision), self._clock()
        if attempt.retry_at is not None and now < attempt.retry_at:
            return
        if app and app.is_from_file and not app.build and not app.has_failed:
            attempt.ran_at = None
            return  # The file's builder is running, and its result would overwrite a `serve.run`.
        if app and app.build and app.build.is_of(revision) and attempt.retry_at is None:
            _stop(attempt)
            # After it has given up, Serve starts no replica by itself.
            if app.has_failed and not app.is_live:
                cause = app.state.error or "Its replicas did not start."
                self._failed(name, record, revision, RequestError(cause))
            return
        is_shown_soon = attempt.ran_at is not None and now - attempt.ran_at < _SHOWN_WITHIN_S
        if is_shown_soon and not (app and app.is_from_file):
            return
        if revision.lacks_secrets:
            self._failed(name, record, revision, RequestError(_LACKS_SECRETS))
        elif not attempt.planning:
            attempt.planning = self._serve.plan(revision)
        elif attempt.planning.done() and not attempt.planning.exception():
            if (planned := attempt.planning.result()).version != revision.version:
                return  # The next step stores the version first.
            attempt.planning, attempt.ran_at, attempt.retry_at = None, now, None
            attempt.error = None
            try:
                self._serve.run(name, revision, planned, len(app.state.replicas) if app else 0)
            except RequestError as error:
                self._failed(name, record, revision, error)

    def _delete_unwanted(self, seen: Observation, wanted: set[str]) -> None:
        records, now, since = self._ledger.records, self._clock(), {}
        for key, record in list(records.items()):
            names = [record.name, canary_of(record.name)] if record.kind == "model" else []
            for name in names:
                app = None if name in wanted else seen.applications.get(name)
                if app and is_unwanted(record, app):
                    since[name] = self._unwanted_since.get(name, now)
                    if now - since[name] >= _DELETE_AFTER_S:
                        self._serve.delete(name)
            is_gone = not any(name in seen.applications or name in seen.deleting for name in names)
            if record.removal == "done" and is_gone and record.applied_digest is None:
                del records[key]
        self._unwanted_since = since

    def _attempt(self, name: str, revision: Revision) -> _Attempt:
        attempt = self._attempts.get(name)
        if not attempt or attempt.revision_id != revision.id:
            if attempt:
                _stop(attempt)
            attempt = self._attempts[name] = _Attempt(revision.id, self._clock())
        return attempt

    def _blocker(self, name: str, seen: Observation) -> endpoints.Blocker | None:
        """What keeps a model from answering an endpoint's requests."""
        record, app = self._ledger.records.get(("model", name)), seen.applications.get(name)
        if record and record.changing and record.changing is record.wanted:
            return f"The model {name} is loading.", True
        if record and not record.serving and (error := record.revisions[-1].error):
            return f"The model {name} failed to load: {error}", False
        if not (record.serving if record else app):
            return f"There is no model named {name[:200]!r}.", False
        if error := self.error_of(name):
            return f"The model {name} failed to load: {error}", False
        is_ready = app and app.state.status in ("ready", "idle")
        return None if is_ready else (f"The model {name} is loading.", True)

    def _canary_blocker(
        self, seen: Observation, record: Record, canary: Revision
    ) -> endpoints.Blocker | None:
        if record.kind == "endpoint":
            blocker = partial(self._blocker, seen=seen)
            return endpoints.canary_blocker(self._ledger.records, record.name, canary, blocker)
        if error := self.error_of(name := canary_of(record.name)):
            return error, False
        app = seen.applications.get(name)
        if app and app.is_live and app.build and app.build.is_of(canary):
            return None
        return progress(record, app) or "It is loading.", True


def is_unwanted(record: Record, app: Application) -> bool:
    """Return whether to delete an application that should run no revision.

    An application that failed to start from the Serve config is kept, so that both Serve and rehost
    go on showing its error.
    """
    is_own = bool(app.build and app.build.revision_id)
    has_earlier_replicas = bool(record.follows_file and app.state.update)
    return record.removal == "done" or record.is_entry_removed or is_own or has_earlier_replicas


def progress(record: Record, app: Application | None) -> str | None:
    """What a release is waiting for, if that is more than its own loading."""
    if not app or not app.state.waiting_for:
        return None
    spare = " A release needs room for a spare replica, beside those that serve."
    return f"It is waiting for {app.state.waiting_for}.{spare if record.serving else ''}"


def _stop(attempt: _Attempt) -> None:
    if attempt.planning:
        attempt.planning.cancel()
    attempt.planning = attempt.ran_at = None
