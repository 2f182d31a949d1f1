"""Releases through the ingress's control API, as `rehost deploy` and its siblings make them."""

import time
from collections.abc import Callable
from typing import Any

import urllib3

PATIENCE_S = 180
_UNDER_WAY = ("loading", "promoting")


class Control:
    def __init__(self, port: int) -> None:
        self._url = f"http://127.0.0.1:{port}/control"

    def deploy(
        self, name: str, env: dict[str, str], outcome: str, canary: int | None = None
    ) -> None:
        """Change these variables, and wait for the new revision to have that outcome."""
        body = {"models": {name: {"args": {"env": env}}}, "merge": True, "canary": canary}
        self._expect(outcome, self._ask("deploy", body))

    def deploy_endpoints(self, endpoints: dict[str, Any]) -> None:
        self._ask("deploy", {"endpoints": endpoints})
        until(self.is_settled)

    def change(self, name: str, action: str, outcome: str, **body: Any) -> None:
        """Promote or roll back, and wait for the revision to have that outcome."""
        self._expect(outcome, self._ask(f"names/{name}/{action}", body))

    def is_settled(self) -> bool:
        names = self._ask("names")["names"]
        return not any(each["outcome"] in _UNDER_WAY for n in names for each in n["revisions"])

    def _expect(self, outcome: str, answer: dict[str, Any]) -> None:
        (change,) = answer["changes"]

        def revision() -> dict[str, Any]:
            revisions = self._ask(f"names/{change['name']}")["revisions"]
            return next(each for each in revisions if each["number"] == change["revision"])

        until(lambda: revision()["outcome"] not in _UNDER_WAY)
        if (found := revision())["outcome"] != outcome:
            raise RuntimeError(f"{change} should have ended as {outcome!r}, but is {found}.")

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        method = "GET" if body is None else "POST"
        reply = urllib3.request(method, f"{self._url}/{path}", json=body, timeout=PATIENCE_S)
        if reply.status >= 300:
            raise RuntimeError(f"{method} /control/{path} gave {reply.status}: {reply.data!r}")
        return reply.json()


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The server did not get there in {PATIENCE_S} s.")
        time.sleep(0.2)
