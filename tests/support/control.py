"""The control API, as a client of a running server calls it."""

import http.client
from contextlib import suppress

from . import eventually
from .cluster import Client


class Control:
    def __init__(self, client: Client):
        self.client = client

    def ask(self, path, body=None, method="POST"):
        """Tries again while the reconciler or an ingress is restarting."""

        def answered():
            with suppress(OSError, http.client.HTTPException):
                answer = self.client.send(method, f"/control/{path}", body)
                return answer.status not in (502, 503) and answer

        return eventually(answered, 180, lambda: self.client.get("/control/names").text)

    def history(self, name):
        return self.ask(f"names/{name}", method="GET").json

    def outcomes(self, name):
        return [each["outcome"] for each in self.history(name)["revisions"]]

    def start(self, name, canary=None, **args):
        body = {"models": {name: {"args": args}}, "merge": True, "canary": canary}
        return self.ask("deploy", body).json

    def settled(self, name):
        """The last revision, once nothing is under way."""
        eventually(
            lambda: not {"loading", "promoting"} & set(self.outcomes(name)),
            240,
            lambda: self.history(name),
        )
        return self.history(name)["revisions"][-1]

    def deploy(self, name, canary=None, **args):
        self.start(name, canary, **args)
        return self.settled(name)

    def change(self, name, action, **body):
        assert self.ask(f"names/{name}/{action}", body).json["changes"]
        return self.settled(name)

    def remove(self, name):
        assert self.ask(f"names/{name}", method="DELETE").json["changes"]

    def versions(self, name, calls=40):
        """The values of VERSION with which the puppet answers."""
        return {self.client.invoke(name, {"ask": "VERSION"}).json for _ in range(calls)}

    def until_versions(self, name, *wanted):
        eventually(lambda: self.versions(name) == set(wanted), 120, lambda: self.history(name))
