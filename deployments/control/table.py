"""What control tells the ingresses: the models, their canaries' shares and the endpoints."""

from dataclasses import dataclass, field, replace

from ...configs import ModelArgs
from ...configs.endpoint import Endpoint
from ..cluster.model_info import ModelInfo, salvaged
from ..cluster.state import State, canary_of, is_canary
from . import endpoints
from .canaries import trial_of
from .ledger import Ledger
from .observation import Observation
from .reconciler import Reconciler, is_unwanted
from .records import Record, Records, Revision
from .split import Split, routes_of


@dataclass(frozen=True)
class RoutingTable:
    states: dict[str, State] = field(default_factory=dict)  # by application, canaries too
    canary_percents: dict[str, float] = field(default_factory=dict)  # by name
    endpoints: dict[str, Endpoint] = field(default_factory=dict)  # a `Split` during a canary
    # Each model's tag for counting canary responses, by name.
    trials: dict[str, str] = field(default_factory=dict)
    # The numbers of each endpoint's serving revision and of its canary.
    endpoint_revisions: dict[str, tuple[int | None, int | None]] = field(default_factory=dict)
    # A greater stamp means a newer table, even if the two tables come from different controls.
    stamp: tuple[float, float, int] = field(default=(0, 0, 0), compare=False)


def table(ledger: Ledger, reconciler: Reconciler, seen: Observation) -> RoutingTable:
    states = {name: app.state for name, app in seen.applications.items() if not is_canary(name)}
    percents, trials = {}, {}
    for (kind, name), record in ledger.records.items():
        if kind != "model":
            continue
        app = seen.applications.get(name)
        if revision := record.serving or record.wanted:
            state = _state(name, revision, seen, reconciler.error_of(name))
            states[name] = _with_release(state, record)
        elif app and is_unwanted(record, app):
            del states[name]
        if trial := trial_of(record):
            trials[name] = trial
        if canary := record.canary:
            own = canary_of(name)
            state = _state(own, canary, seen, reconciler.error_of(own))
            states[own] = replace(state, revision=canary.number)
            # When a new canary replaces this one, its replicas serve as soon as each has loaded, so
            # use the smaller share.
            percents[name] = min(
                each.percent or 0 for each in (canary, record.wanted_canary) if each
            )
    for key in [*seen.file, *ledger.unknown()]:
        if (error := ledger.why_unknown(key)) and (key[0] == "model" or key[1] in states):
            states[key[1]] = _unknown(key[1], states.get(key[1]), error)
    revisions = {
        name: (record.serving_number, record.canary and record.canary.number)
        for (kind, name), record in ledger.records.items()
        if kind == "endpoint"
    }
    states = dict(sorted(states.items()))
    return RoutingTable(states, percents, _endpoints(ledger.records), trials, revisions)


def _endpoints(records: Records) -> dict[str, Endpoint]:
    found = endpoints.in_force(records)
    for name, endpoint in found.items():
        record, routes = records["endpoint", name], routes_of(endpoint)
        canary, trial = record.canary, trial_of(record)
        if canary or trial:  # Until the canary has loaded, both routes are the serving one.
            found[name] = Split.of(routes[0], routes[-1], (canary and canary.percent) or 0, trial)
    return found


def _state(name: str, revision: Revision, seen: Observation, error: str | None) -> State:
    app = seen.applications.get(name)
    if app and (app.state.replicas or app.state.status == "idle"):
        return replace(app.state, error=error or app.state.error)
    if app and (app.build.is_of(revision) if app.build else revision.outcome == "loading"):
        return app.state
    # Serve has nothing of this revision yet, as after a restart. Callers wait, as for any load.
    info = ModelInfo.of(salvaged(revision.entry.get("args", {})))
    status = "failed" if error else "loading"
    return State(name, status, info, error=error, settled=bool(error), wanted_replicas=1)


def _with_release(state: State, record: Record) -> State:
    serving, last = record.serving, record.revisions[-1]
    state = replace(state, revision=record.serving_number, overrides_file=record.overrides_file)
    if serving and record.changing:
        return replace(state, update="in progress")
    if serving and last.outcome == "failed" and state.status != "failed":
        return replace(state, update="failed", error=last.error)
    return state


def _unknown(name: str, state: State | None, error: str) -> State:
    """Return the state of a model whose record is unreadable.

    Running replicas go on serving, since they were wanted when they started. No new ones start.
    """
    if state and state.replicas:
        return replace(state, error=error)
    return State(name, "failed", ModelInfo.of(ModelArgs(source="?")), error=error)
