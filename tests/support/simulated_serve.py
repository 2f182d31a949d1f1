"""A model of how Serve treats applications, for the reconciler's tests that need no Ray.

tests/deployments/control/test_on_serve.py and test_survival.py hold the same rules on a real Serve.
"""

from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from rehost.configs import IngressArgs, ModelArgs
from rehost.deployments.cluster.model_info import ModelInfo
from rehost.deployments.cluster.serve_config import digest
from rehost.deployments.cluster.state import State, is_canary, model_of
from rehost.deployments.control import changes, following
from rehost.deployments.control.canaries import trial_of
from rehost.deployments.control.comparison import Answers, Tally
from rehost.deployments.control.ledger import Ledger
from rehost.deployments.control.observation import Application, Build, FileEntry, Observation
from rehost.deployments.control.operations import Operations
from rehost.deployments.control.reconciler import Planned, Reconciler
from rehost.deployments.control.records import Step
from rehost.deployments.control.store import Store
from rehost.deployments.control.table import table
from rehost.deployments.requests.author import Author
from rehost.handlers import RequestError

AUTHOR = Author("deploy")
INFO = ModelInfo.of(ModelArgs(source="?"))
SETTINGS = IngressArgs(allow_sources=["s3://models"])


def entry(source, **args):
    """A source's name says how it behaves: `missing`, `broken` and `hung` ones never load."""
    return {"args": {"source": f"s3://models/{source}", "load_timeout_s": 60, **args}}


def source_of(found):
    return found["args"]["source"].rpartition("/")[2]


@dataclass
class App:
    is_from_file: bool = False
    building: FileEntry | None = None
    target: tuple | None = None  # a build and its source
    running: tuple | None = None
    has_failed: bool = False
    is_deleting: bool = False
    replicas: int = 0


@dataclass
class World:
    """A server: its config, its Serve, and a control with a real store."""

    folder: Path
    file: dict = field(default_factory=dict)
    apps: dict = field(default_factory=dict)
    contents: dict = field(default_factory=dict)  # each source's version, 1 at first
    now: float = 0
    runs: int = 0
    ledger: Ledger | None = None

    def __post_init__(self):
        self.start_control()

    def start_control(self):
        """As after a kill: nothing that the last one held in memory is left."""
        if self.ledger:
            self.ledger.close()
        self.plans, self.followed = [], None
        self.ledger = Ledger(Store(str(self.folder)))
        self.reconciler = Reconciler(self.ledger, self, lambda: self.now, lambda: self.now)
        self.ledger.sync()

    def restart(self):
        self.apps = {}
        self.start_control()
        self.apply(self.file)

    def serve_deploy(self, endpoints=None, **models):
        listed = {("model", name): each for name, each in models.items()}
        listed |= {("endpoint", name): each for name, each in (endpoints or {}).items()}
        self.apply({key: FileEntry(each, digest(each)) for key, each in listed.items()})

    def apply(self, file):
        earlier, self.file = self.file, file
        for name, app in self.apps.items():
            if app.is_from_file and ("model", name) not in file:
                self.delete(name)
        for key, listed in file.items():
            if key[0] == "model":
                app = self.apps.setdefault(key[1], App())
                if app.is_deleting or not app.is_from_file or earlier.get(key) != listed:
                    app.is_from_file, app.building, app.target = True, listed, None
                    app.has_failed = app.is_deleting = False

    def plan(self, revision):
        self.plans.append((future := Future(), revision.entry, revision.version))
        return future

    def run(self, name, revision, planned, replicas):
        app = self.apps.setdefault(name, App())
        app.target = Build(revision_id=revision.id), source_of(revision.entry), self.runs
        app.is_from_file = app.has_failed = app.is_deleting = False
        self.runs += 1

    def delete(self, name):
        self.apps[name].is_deleting, self.apps[name].running = True, None

    def lose_replica(self, name):
        if app := self.apps.get(name):
            app.running = None

    def tick(self):
        """Each plan, builder and replica makes one step."""
        self.now += 1
        plans, self.plans = self.plans, []
        for future, planned, version in plans:
            if future.cancelled():
                continue
            if (source := source_of(planned)).startswith("missing"):
                future.set_exception(RequestError(f"{source} does not exist."))
            else:
                future.set_result(Planned(version or self._version(source), None))
        for name, app in list(self.apps.items()):
            if app.is_deleting:
                del self.apps[name]
            elif listed := app.building:  # Its result overwrites what control has run meanwhile.
                source = source_of(listed.entry)
                version = None if source.startswith("missing") else self._version(source)
                app.target = Build(None, listed.digest, version), source, self.now
                app.building, app.is_from_file, app.has_failed = None, True, False
            elif app.target and app.running != app.target and self._is_admitted(name, app):
                app.has_failed = app.target[1].startswith(("missing", "broken"))
                if not app.has_failed and not app.target[1].startswith("hung"):
                    app.running = app.target

    def step(self):
        self.ledger.sync()
        self.reconciler.step(self.observe())
        self.followed = self.file

    def settle(self):
        """Goes on for longer than any release may take."""
        for seconds in [0] * 8 + [100] + [0] * 8 + [100] + [0] * 8:
            self.now += seconds
            self.step()
            self.tick()
        self.step()

    def observe(self):
        applications = {}
        for name, app in self.apps.items():
            if not app.is_deleting:
                update = "failed" if app.has_failed else "in progress"
                state = State(
                    name,
                    "ready" if app.running else "failed" if app.has_failed else "loading",
                    INFO,
                    frozenset({"replica"} if app.running else ()),
                    error=f"{app.target[1]} cannot load." if app.has_failed else None,
                    update=update if app.running and app.running != app.target else None,
                )
                build = app.target and app.target[0]
                applications[name] = Application(state, build, app.is_from_file, app.has_failed)
        deleting = frozenset(self.apps.keys() - applications.keys())
        return Observation(self.file, applications, deleting, is_only_control=True)

    @property
    def operations(self):
        if self.file != self.followed:  # Control reads a new config before it takes a change.
            self.step()
        return Operations(SETTINGS, Path("/"), self.ledger, self.reconciler, self.observe())

    @property
    def table(self):
        return table(self.ledger, self.reconciler, self.observe())

    def deploy(self, endpoints=None, canary=None, prune=False, **models):
        given = {"models": models, "endpoints": endpoints or {}, "canary": canary, "prune": prune}
        return self.operations.deploy(AUTHOR, given)["changes"]

    def shift(self, name, new, steps, endpoints=None, pruned=(), **models):
        """A release in steps, each a share and a wait, as SageMaker's API makes one.

        `new` is a model's entry or an endpoint's. The others are made and pruned with it.
        """
        key = "model" if "args" in new else "endpoint", name
        made = {("model", n): each for n, each in models.items()}
        made |= {("endpoint", n): each for n, each in (endpoints or {}).items()}
        steps = [Step(percent=percent, wait_s=wait_s) for percent, wait_s in steps]

        def work(records):
            for other, each in made.items():
                changes.deploy(records, other, each, AUTHOR)
            changes.deploy(
                records, key, new, AUTHOR, steps[0].percent, steps=steps, rolls_back=True
            )
            after = [records[each].loading.id for each in [key, *made]]
            for each in pruned:
                changes.prune(changes.find(records, each), after)

        if self.file != self.followed:
            self.step()
        self.ledger.change(work)

    def count_failures(self, name, kind="model"):
        """An ingress reports that the canary fails every request, and the other revision none."""
        record = self.ledger.records.get((kind, name))
        tally = Tally(record and trial_of(record), 50, Answers(good=30), Answers(failed=30))
        return bool(record and record.canary) and self.reconciler.count([tally])

    def run_for(self, seconds):
        for _ in range(seconds):
            self.step()
            self.tick()

    def ask(self, operation, name, **more):
        return getattr(self.operations, operation)(AUTHOR, name, **more)["changes"]

    def answering(self, name):
        app = self.apps.get(name)
        return app.running[1] if app and app.running and not app.is_deleting else None

    def record(self, name, kind="model"):
        return self.ledger.records[kind, name]

    def outcomes(self, name, kind="model"):
        return [each.outcome for each in self.record(name, kind).revisions]

    def _version(self, source):
        return str(self.contents.get(source, 1))

    def _is_admitted(self, name, app):
        record, build = self.ledger.records.get(("model", model_of(name))), app.target[0]
        return record and following.wants(record, build, is_canary(name))
