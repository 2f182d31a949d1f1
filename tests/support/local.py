"""Loads a model into the test's own process, as a replica does but without Ray."""

import json
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from rehost.configs import ModelArgs
from rehost.handlers import Request, Response, loading, planning
from rehost.handlers.answering import Batches, Call, End, Head, answer
from rehost.handlers.contract import Placement

from . import JSON

_STOOD_IN = ("sagemaker", "cortex_")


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


def _assembled(parts):
    first = parts[0].response if isinstance(parts[0], Head) else parts[0]
    assert isinstance(parts[-1], Response | End)
    chunks = [part for part in parts if isinstance(part, bytes)]
    broken = parts[-1].error if isinstance(parts[-1], End) else None
    body = first.body + b"".join(chunks)
    return Answer(first.status, body, first.content_type, dict(first.headers), chunks, broken)


class LocalModel:
    def __init__(self, loaded):
        self.handler, self.description = loaded.handler, loaded.description

    def __call__(self, *values, **named):
        return self.together([request(*values, **named)])[0]

    def together(self, requests):
        """Answers requests that arrived at the same moment."""
        parts = [[] for _ in requests]
        calls = [Call(each, own.append) for each, own in zip(requests, parts, strict=True)]
        if self.handler.joins_requests:
            batches = Batches(self.handler)
            batches.add(calls)
            batches.run()
        else:
            for call in calls:
                answer(self.handler, call)
        return [_assembled(own) for own in parts]


def plan(source, **args):
    return planning.plan(ModelArgs.parse({"source": str(source), **args}))


@contextmanager
def loaded(source, placement=None, **args):
    """Loading takes over the process, so this puts it back afterwards."""
    folder, environment = os.getcwd(), dict(os.environ)
    lists = {name: list(getattr(sys, name)) for name in ("path", "meta_path", "argv")}
    known = set(sys.modules)
    try:
        model = loading.load(plan(source, **args), placement or Placement("test", threads=2))
        try:
            yield LocalModel(model)
        finally:
            model.handler.close()
            model.workspace.remove()
    finally:
        os.chdir(folder)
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
