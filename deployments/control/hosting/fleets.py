"""Presents a name as a SageMaker endpoint, with variants and a status.

These are derived from the records, so they are also correct for a name that the Serve config or
`rehost deploy` created or changed. The endpoint's resource stores only what the records lack.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict

from ....configs.endpoint import DEFAULT_VARIANT, Endpoint, is_model, models_of
from ....configs.sagemaker import Described
from ....configs.sagemaker.resources import holds_components
from ...cluster.model_info import salvaged
from ...requests.hosting_call import AwsError
from .. import endpoints, permissions
from ..records import Key, Kind, Record, Revision
from ..resources import Resource
from .account import Account

# The `via` of a release made by the autoscaling API. Such a release leaves the endpoint InService,
# and any other change cancels it.
SCALING = "autoscaling"


class Release(BaseModel):
    """A create or an update that is under way."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    operation: str
    started_at: float
    ends_by: float | None = None
    config: Described | None = None  # None for UpdateEndpointWeightsAndCapacities
    awaited: list[tuple[Kind, str, str]] = []  # the kind, name and id of each revision to wait for
    made: list[Key] = []  # the names to remove if the release fails
    replaced: list[Key] = []  # the names to remove if the release succeeds


class State(BaseModel):
    """The `state` of an endpoint's resource."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    config: Described | None = None  # a copy, since callers may delete the config
    deployment: Described | None = None  # the last DeploymentConfig
    lone_weight: float | None = None  # the only variant's weight, which the route does not store
    # Settings from the Serve config or the command line that each update preserves: those of the
    # endpoint's only model, and the `replicas` of each variant that autoscales.
    settings: dict[str, Any] = {}
    autoscaling: dict[str, dict[str, Any]] = {}
    release: Release | None = None
    deleted: list[Key] = []


@dataclass(frozen=True)
class Variant:
    name: str
    member: Key  # the model or endpoint that serves the variant
    weight: float
    models: list[str]
    is_shadow: bool = False


class Fleet:
    def __init__(self, account: Account, name: str) -> None:
        self._account, self.name = account, name
        self.resource = account.resources.get(("endpoint", name))
        self.route = account.routes.get(name)

    @classmethod
    def find(cls, account: Account, name: str) -> "Fleet":
        account.require(name)
        fleet = cls(account, name)
        if not fleet.exists:
            raise account.missing("endpoint", name)
        if account.call.is_change and account.rights.is_anonymous:
            # On a server that is open to anyone, callers change only what they could have deployed.
            context = account.context()
            for each in fleet.revisions(name for v in fleet.variants for name in v.models):
                source = salvaged(each.entry.get("args", {})).anchored(context.folder).source
                permissions.allowed_source(source, context.allow_sources)
        return fleet

    @cached_property
    def state(self) -> State:
        return State.model_validate(self.resource.state if self.resource else {})

    @property
    def arn(self) -> str:
        return self._account.arn("endpoint", self.name)

    @property
    def exists(self) -> bool:
        resource = self.resource
        has_never_served = resource and resource.failure and not self.state.config
        return bool(
            self.parts
            or self.holds_components
            or has_never_served
            or (resource and resource.status)
        )

    @property
    def holds_components(self) -> bool:
        return bool(self.state.config and holds_components(self.state.config))

    @cached_property
    def parts(self) -> list[Record]:
        """The endpoint's own record, and those of the parts (NAME.PART) that it routes to."""
        records = self._account.records
        first = [records.get((kind, self.name)) for kind in ("endpoint", "model")]
        found = [each for each in first if each and _is_present(each)][:1]
        for record in found:  # The loop also visits the records that it appends.
            for key in self._members(record):
                is_own = is_part(key[1], self.name)
                each = records.get(key)
                if is_own and each and _is_present(each) and all(each is not f for f in found):
                    found.append(each)
        return found

    @cached_property
    def lone_model(self) -> Record | None:
        """The endpoint's only model, if that is one of its parts and has no endpoint in between."""
        routes = self._account.routes
        models = models_of(self.name, routes, shadows=True) if self.route else [self.name]
        own = [each for each in self.parts if each.kind == "model" and [each.name] == models]
        inner = [each for each in self.parts if each.kind == "endpoint" and each.name != self.name]
        return own[0] if own and not inner and not self.holds_components else None

    @property
    def subject(self) -> Record | None:
        """The record whose revisions correspond to the endpoint's configs."""
        return self.lone_model or (self.parts[0] if self.parts else None)

    @property
    def label(self) -> str | None:
        """The name of the endpoint config that is serving, or None if a part was changed since."""
        if not (subject := self.subject):
            return None
        own = subject.serving or subject.revisions[-1]
        for part in self.parts:
            # Updating the only model leaves the route unchanged, with the earlier config's label.
            other = part.serving or own
            is_older_route = part.kind == "endpoint" and _time(other) < _time(own)
            if other.label != own.label and not is_older_route:
                return None
        return own.label

    @property
    def config(self) -> Described | None:
        """The last endpoint config that was applied, if it is still in force."""
        last = self.state.config
        is_in_force = last and (self.holds_components or last["EndpointConfigName"] == self.label)
        return last if is_in_force else None

    @property
    def status(self) -> str:
        if self.resource and self.resource.status:
            return self.resource.status
        if self.holds_components:
            return "InService"
        if not (self.parts and self.parts[0].serving):
            return "Creating" if self.on_trial else "Failed"
        if any(each.via != SCALING for each in self.on_trial):
            # The Serve config's route is in force at once, before its models have loaded.
            models = [each for each in self.parts if each.kind == "model"]
            return "Creating" if models and not any(each.serving for each in models) else "Updating"
        return "InService" if self._can_answer() else "Failed"

    @property
    def failure(self) -> str | None:
        """The error of the last change, whether that was made through this API or another way."""
        revisions = [each for part in self.parts for each in part.revisions]
        made = [each for each in revisions if each.via != SCALING or each.error]
        latest = max([] if self.holds_components else made, key=_time, default=None)
        if self.resource and (not latest or latest.created_at <= self.resource.modified_at):
            found = self.resource.failure
        else:
            found = latest and latest.error
        if not found and self.status == "Failed":
            states = [self._account.seen.applications.get(each.name) for each in self.parts]
            found = next((each.state.error for each in states if each and each.state.error), None)
        return found

    @property
    def on_trial(self) -> list[Revision]:
        return [each for part in self.parts for each in (part.loading, part.canary) if each]

    @property
    def created_at(self) -> float:
        return self.resource.created_at if self.resource else self.parts[0].revisions[0].created_at

    @property
    def modified_at(self) -> float:
        times = [] if self.holds_components else [_time(each.revisions[-1]) for each in self.parts]
        return max(times + ([self.resource.modified_at] if self.resource else []))

    @cached_property
    def variants(self) -> list[Variant]:
        """The serving variants. A name that is just a model has one default variant."""
        if not (self.route or self.lone_model):
            return []
        route = self.route or Endpoint(model=self.name)
        found = [self._variant(k, each.model, each.weight) for k, each in route.variants.items()]
        if route.model:
            found = [self._variant(DEFAULT_VARIANT, route.model, 1)]
        elif not found:
            models = models_of(self.name, self._account.routes)
            found = [Variant(DEFAULT_VARIANT, ("endpoint", self.name), 1, models)]
        if len(found) == 1 and self.state.lone_weight is not None:
            found = [replace(found[0], weight=self.state.lone_weight)]
        if shadow := route.shadow:
            weight = sum(each.weight for each in found) * shadow.percent / 100
            found.append(
                self._variant(
                    shadow.model.rpartition(".")[2].rstrip("_"), shadow.model, weight, True
                )
            )
        return found

    def count(self, variant: Variant) -> int:
        """Return the variant's number of running replicas."""
        return self._account.seen.replica_count(variant.models)

    def revisions(self, models: Iterable[str]) -> list[Revision]:
        records = [self._account.records.get(("model", name)) for name in models]
        return [each.serving for each in records if each and each.serving]

    def require_calm(self) -> None:
        """Refuse a change while another is in progress, but cancel a release by autoscaling."""
        if self.status not in ("InService", "Failed"):
            raise AwsError(f'Cannot update in-progress endpoint "{self.arn}".')
        for each in self.parts:
            if each.loading and each.loading.via == SCALING:
                each.cancel_changes()

    def save(self, state: dict[str, Any] | None = None, **fields: Any) -> Resource:
        """Update the endpoint's resource, creating it if the name was not made through this API."""
        account = self._account
        resource = account.resources.get(("endpoint", self.name)) or account.create(
            "endpoint", self.name, {}, created_at=self.created_at
        )
        merged = State.model_validate(resource.state | (state or {}))
        return account.update(resource, state=merged.model_dump(mode="json"), **fields)

    def _variant(self, name: str, member: str, weight: float, is_shadow: bool = False) -> Variant:
        routes = self._account.routes
        if is_model(member, self.name, routes):
            return Variant(name, ("model", member), weight, [member], is_shadow)
        return Variant(name, ("endpoint", member), weight, models_of(member, routes), is_shadow)

    def _members(self, record: Record) -> list[Key]:
        if record.kind == "model":
            return []
        revisions = [each for each in (record.serving, record.loading, record.canary) if each]
        names = [n for each in revisions for n in endpoints.route_of(each).references]
        return [(kind, name) for name in names for kind in ("endpoint", "model")]

    def _can_answer(self) -> bool:
        def can_answer(name: str) -> bool:
            if application := self._account.seen.applications.get(name):
                return application.state.status != "failed"
            return bool(self.revisions([name]))  # The reconciler is about to start the model again.

        answering = [name for each in self.variants if not each.is_shadow for name in each.models]
        return any(map(can_answer, answering))


def is_part(name: str, endpoint: str) -> bool:
    return name == endpoint or name.startswith(f"{endpoint}.")


def _time(revision: Revision) -> float:
    return revision.created_at


def _is_present(record: Record) -> bool:
    """Return whether the record counts as existing.

    As on SageMaker, a name that never loaded exists until it is deleted.
    """
    if record.removal == "done":
        return False
    last = record.revisions[-1]
    has_failed = last.outcome == "failed" and not last.file_digest
    return bool(record.wanted or record.follows_file or has_failed)


def names(account: Account) -> list[str]:
    """Return the names that may be endpoints, leaving out the parts of other endpoints."""
    known = {name for _, name in account.records} | {each.name for each in account.all("endpoint")}
    return [name for name in known if "." not in name or name.partition(".")[0] not in known]
