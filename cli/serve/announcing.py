"""Says when each model is ready, or why it is not."""

import json
import math
import os
import shlex
import time
from collections.abc import Mapping
from typing import Any

from ...deployments.cluster import serve_config, status
from ...deployments.cluster.state import State, is_canary
from .. import output
from ..client import Client, Reply

# Report a loaded model that has been unreachable for this long.
_UNREACHABLE_S = 15
_TEXT = json.dumps({"inputs": "I loved it."})
_SAMPLES = {
    "question-answering": json.dumps({"inputs": {"question": "Who?", "context": "Ana won."}}),
    "fill-mask": json.dumps({"inputs": "I [MASK] it."}),
    "zero-shot-classification": json.dumps(
        {"inputs": "I loved it.", "parameters": {"candidate_labels": ["praise", "complaint"]}}
    ),
}


class Announcer:
    def __init__(self, config: Mapping[str, Any]) -> None:
        http = config["http_options"]
        given = str(http["host"])
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(given, given)
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{http['port']}"
        entries = {each.get("name", "default"): each for each in config["applications"]}
        self._ingress_name = name = serve_config.ingress(entries)
        route = name and entries[name].get("route_prefix", "/")
        self._ingress = self._url + route.rstrip("/") if route else None
        self._has_only_ingress = len(entries) == 1
        self._client = Client(5)
        self._models: dict[str, State] = {}
        self._announced: dict[str, str] = {}
        self._unreachable_since: dict[str, float] = {}
        self._served = self._has_summed_up = False

    @property
    def waiting(self) -> bool:
        return not self._served or not all(
            state.settled and name in self._announced for name, state in self._models.items()
        )

    @property
    def is_hopeless(self) -> bool:
        """Whether the start has failed for good.

        A server that has served stays up, to be repaired.
        """
        if self._served:
            return False
        # The ingress has failed, and every replica waits for it.
        if self._ingress_name in self._announced:
            return True
        all_failed = {state.status for state in self._models.values()} == {"failed"}
        return all_failed and not self._has_stored_releases()

    def update(self) -> None:
        for name, error in (status.other_failures() if self.waiting else {}).items():
            if name not in self._announced:
                self._announced[name] = error
                output.say(f"{name} failed: {error}")
        found = status.read(self._models)
        self._models = {name: state for name, state in found.items() if not is_canary(name)}
        for name, state in self._models.items():
            news = _news(state)
            if not news or news == self._announced.get(name):
                continue
            if news != "is ready":
                output.say(f"{name} {news}")
            elif command := self._command_once_reachable(state):
                output.say(f"{name} is ready. Try:\n  {command}")
                self._served = True
                self._unreachable_since.pop(name, None)
            else:
                continue
            self._announced[name] = news
        if not self._has_summed_up:
            self._sum_up()

    def _sum_up(self) -> None:
        """Print one summary of the start, since each model's own line has scrolled away."""
        if self._has_only_ingress and self._ingress and not self._models:
            if self._client.send(f"{self._ingress}/control/names").status in (200, 401):
                output.say(
                    f"The ingress is ready at {self._ingress}. `rehost deploy` adds a model."
                )
                self._served = self._has_summed_up = True
        elif not self.waiting:
            self._has_summed_up = True
            failed = [name for name, state in self._models.items() if state.status == "failed"]
            if (count := len(self._models)) > 1:
                ending = f" Failed: {', '.join(failed)}." if failed else ""
                output.say(f"{count - len(failed)} of {count} models are ready.{ending}")

    def _has_stored_releases(self) -> bool:
        """Whether control may yet run a revision that served before this start."""
        if not self._ingress:
            return False
        reply = self._client.send(f"{self._ingress}/control/names")
        if reply.status != 200:  # The ingress is still starting, unless it refused this process.
            return reply.status not in (401, 403)
        records = json.loads(reply.body)["names"]
        models = [each for each in records if each["kind"] == "model"]
        return any(each["serving"] and not each["error"] for each in models)

    def _command_once_reachable(self, state: State) -> str | None:
        """Return a sample command once the model is reachable, or None until then.

        Ray's proxy learns of a replica a moment after Serve does.
        """
        url, task = "", None
        if self._ingress:
            reply = self._ask(state.name, f"{self._ingress}/models/{state.name}")
            found = json.loads(reply.body) if reply.status == 200 else {}
            if found.get("status") not in ("ready", "idle"):
                return None
            url, task = f"{self._ingress}/models/{state.name}/invoke", found.get("task")
        if state.route_prefix:
            url = self._url + state.route_prefix
            if state.replicas and self._ask(state.name, f"{url.rstrip('/')}/ping").status != 200:
                return None
        return _curl(url, task) if url else "giving it a route_prefix, or adding the ingress"

    def _ask(self, name: str, url: str) -> Reply:
        reply, now = self._client.send(url), time.monotonic()
        if reply.status == 200:
            return reply
        if now - self._unreachable_since.setdefault(name, now) > _UNREACHABLE_S:
            self._unreachable_since[name] = math.inf  # Report it only once.
            output.say(f"{name} has loaded, but {url} {_why_unreachable(reply)}")
        return reply


def _why_unreachable(reply: Reply) -> str:
    if reply.status == 401:
        return "refused the API key. Set REHOST_API_KEY here to the server's."
    found = f"answers {reply.status}" if reply.status else "does not answer"
    return f"{found}. Ray's proxy or the ingress may not have started; `serve status` tells."


def _news(state: State) -> str | None:
    if state.status == "failed":
        return f"failed: {state.error}"
    if state.status == "loading":
        return state.waiting_for and f"is waiting for {state.waiting_for}"
    return "is ready"


def _curl(url: str, task: str | None) -> str:
    kind, body = "application/json", _SAMPLES.get(task or "", _TEXT) if task else "@request.json"
    if task and task.startswith(("image", "object")):
        kind, body = "image/jpeg", "@photo.jpg"
    elif task and task.startswith(("audio", "automatic-speech")):
        kind, body = "audio/wav", "@speech.wav"
    key = ' -H "Authorization: Bearer $REHOST_API_KEY"' if os.environ.get("REHOST_API_KEY") else ""
    return shlex.join(["curl", url, "-H", f"Content-Type: {kind}", "--data-binary", body]) + key
