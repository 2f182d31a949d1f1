"""Loads a model into the test's own process as a worker does, which spares importing torch anew."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rehost.cli.check import findings
from rehost.configs import ModelArgs
from rehost.handlers import Request
from rehost.handlers.jobs import Jobs
from rehost.handlers.metrics import Metrics
from rehost.handlers.planning import planner, snapshot
from rehost.handlers.worker import imports, loading, protocol, repairs
from rehost.handlers.worker.answering import Batches, Call, answer
from rehost.sources import cache
from threadpoolctl import threadpool_limits

from . import JSON, REPOSITORY

_STOOD_IN = ("sagemaker", "cortex_")

repairs.register()


@dataclass
class Answer:
    status: int
    body: bytes
    content_type: str
    headers: dict
    chunks: list
    broken: str | None = None

    @property
    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)

    @property
    def text(self):
        return self.body.decode()


def request(body=b"", content_type=JSON, accept=None, headers=None, **fields):
    if not isinstance(body, bytes):
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
    named = {"content-type": content_type, "accept": accept, **(headers or {})}
    return Request(
        body, {k.lower(): v for k, v in named.items() if v is not None}, "id-1", **fields
    )


def _assembled(messages):
    """Through the wire's own encoding, so that what cannot travel fails here too."""
    sent = b"".join(protocol.encode(messages))
    received = protocol.Decoder().feed(sent)
    begun, head, *rest, finished = (e for e in received if not isinstance(e, protocol.Raised))
    assert (type(begun), type(finished)) == (protocol.Begun, protocol.Finished)
    chunks = [each.body for each in rest[:-1]]
    broken = rest[-1].error if head.streams else None
    body = head.body + b"".join(chunks)
    return Answer(head.status, body, head.content_type, dict(head.headers), chunks, broken)


class LocalModel:
    def __init__(self, handler, launch):
        self.handler, self._launch = handler, launch

    @property
    def description(self):
        return loading.describe(self._launch, self.handler)

    def __call__(self, *values, **named):
        return self.together([request(*values, **named)])[0]

    def together(self, requests):
        """Answers requests that arrived at the same moment."""
        messages = [[] for _ in requests]

        def send(*sent):
            for each in sent:
                messages[each.call].append(each)

        calls = [Call(protocol.Submit(n, **vars(each)), send) for n, each in enumerate(requests)]
        if self.handler.batched:
            batches = Batches(self.handler, lambda: None, lambda: None)
            batches.add(calls)
            batches.run()
        else:
            for call in calls:
                answer(self.handler, call)
        return list(map(_assembled, messages))


def planned(source, **args):
    return planner.plan(ModelArgs.parse({"source": str(source), **args}))


@contextmanager
def loaded(source, on_gpu=False, metrics=None, **args):
    """Loading takes over the process, so this puts it back afterwards."""
    start, environment, temporary = os.getcwd(), dict(os.environ), tempfile.gettempdir()
    lists = {name: list(getattr(sys, name)) for name in ("path", "meta_path")}
    known = set(sys.modules)
    folder = Path(tempfile.mkdtemp(dir=cache.folder("local")))
    try:
        launch = snapshot.Snapshot(planned(source, **args), folder).launch("test", 2, on_gpu)
        os.environ.update(launch.variables(os.environ))
        threadpool_limits(int(os.environ["OMP_NUM_THREADS"]))
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != REPOSITORY]
        imports.prepare()
        (checked,) = findings.examine_named([("test", {"source": str(source), **args})])
        handler = loading.load(launch, folder / "1", metrics or Metrics(), Jobs())
        try:
            # Whatever loads must have passed `rehost check`.
            assert checked.problems == []
            yield LocalModel(handler, launch)
        finally:
            handler.close()
    finally:
        os.chdir(start)
        shutil.rmtree(folder)
        tempfile.tempdir = temporary
        os.environ.clear()
        os.environ.update(environment)
        for name in sys.modules.keys() - known:
            facts = vars(sys.modules[name])
            place = f"{facts.get('__file__')}{facts.get('__spec__')}"
            if (
                os.environ["REHOST_CACHE"] in place
                or name.startswith(_STOOD_IN)
                or name.endswith(".toolkit")
            ):
                del sys.modules[name]
        for name, saved in lists.items():
            getattr(sys, name)[:] = saved
