"""The route that `rehost logs` reads.

A caller follows a log by asking again with the last reply's `next`. An open stream would hold up
every stop and update of the ingress, and would end with it.
"""

import asyncio
import re
from collections.abc import Collection
from typing import Any
from urllib.parse import parse_qsl

from ...configs.errors import suggest
from ...handlers import Request, Response
from ...handlers.errors import BadRequest, ModelNotFound, Unavailable
from ..cluster import replica_logs
from ..cluster.state import is_canary, model_of
from ..requests.rights import Rights
from ..telemetry import logs, request_log
from ..telemetry.history import Key
from ..telemetry.log_files import Filter
from . import web
from .caller import Caller
from .control import Control
from .figures import require_known
from .models import History, Models, Router
from .names import Names
from .routing import Protocol, Route

_DEFAULT_LINES, _LONGEST_ID = 200, 400
_OUT_OF_REACH = "The rest of this log is out of reach. Its node may have gone."
# The replica id under which request lines from the history are returned.
_KEPT = "kept"
# In `next`, this follows a replica's offset once the caller was told that its log is unreachable.
_TOLD = "x"
_POSITION = re.compile(rf"(\w+)-(\d{{0,18}})({_TOLD}?)", re.ASCII)


class LogsApi(Protocol):
    def __init__(self, router: Router, models: Models, control: Control, history: History) -> None:
        self._router, self._models, self._control, self._history = router, models, control, history
        self._names, self._readers = Names(router, models), replica_logs.Readers()
        statuses = {200: "Lines, and `next` to give as `after` for later ones", 404: "No such name"}
        inputs = {"lines": "query", "after": "query", "id": "query", "errors": "query"}
        # The parameter is not called `name`, since `Route` would check that against the key's
        # names, and this may be an alias.
        self.routes = [
            Route("GET", "/control/names/{called:path}/logs", self._read, statuses, inputs)
        ]

    async def _read(self, caller: Caller, request: Request, called: str) -> Response:
        """Give the last lines of each replica behind a name that callers use, or of the ingress."""
        require_known(caller.rights)
        query = dict(parse_qsl(request.query, keep_blank_values=True))
        last, wanted = web.count(query, "lines") or _DEFAULT_LINES, _filter(query)
        starts, told = _positions(query.get("after", ""))
        keys = await self._serving_names(called, caller.rights)
        models = [name for kind, name in keys if kind == "model"]
        replicas = await asyncio.to_thread(replica_logs.replicas, models)
        unseen = 0 if "after" in query else None  # A replica that is new is read from its start.
        excerpts = await asyncio.gather(
            *[self._readers.read(e, starts.get(e.id, unseen), last, wanted) for e in replicas]
        )
        found, positions = [], []
        for replica, excerpt in zip(replicas, excerpts, strict=True):
            if excerpt:
                lines, position = excerpt.lines, excerpt.end
            else:
                lines = [] if replica.id in told else [_OUT_OF_REACH]
                position = f"{starts.get(replica.id) or ''}{_TOLD}"
            positions.append(f"{replica.id}-{position}")
            found.append(
                {
                    "replica": replica.id,
                    "model": model_of(replica.application),
                    "canary": is_canary(replica.application),
                    "lines": lines,
                }
            )
        read = {each.id for each, excerpt in zip(replicas, excerpts, strict=True) if excerpt}
        kept, number = await self._from_history(keys, starts.get(_KEPT) or 0, read, wanted)
        if kept := kept if "after" in query else kept[-last:]:
            lines = [line for entry in kept for line in entry]
            found.append({"replica": _KEPT, "model": None, "canary": False, "lines": lines})
        after = ".".join([*positions, f"{_KEPT}-{number}"])
        has_more = any(each and each.has_more for each in excerpts)
        return web.json_response({"logs": found, "next": after, "more": has_more})

    async def _serving_names(self, called: str, rights: Rights) -> list[Key]:
        """Return the endpoints and models that serve a name, if the key may see them."""
        if not self._names.find(called):
            await self._models.fresh()
        named = [key for key in self._names.find(called) if rights.covers(key[1])]
        if not named:
            rights.require_name(called)
            await self._require_past_model(called, rights)
            return [("model", called)]
        members = [
            ("model", member)
            for kind, name in named
            if kind == "endpoint"
            for member in self._router.describe(name)["models"]
            if rights.covers(member)
        ]
        return list(dict.fromkeys([*named, *members]))

    async def _require_past_model(self, name: str, rights: Rights) -> None:
        """Raise unless this name, which is not being served, has logs that the key may read.

        A key's pattern may also match the ingress, a canary or another application, so a limited
        key gets only the names that control knows as models.
        """
        if not rights.has_all_names:
            # Control also knows models that never loaded, and raises for any other name.
            await self._control.call("history", name=name, kind="model", rights=rights)
        elif not await asyncio.to_thread(replica_logs.replicas, [name]):
            known = [*self._models.states, *self._router.endpoints]
            raise ModelNotFound(
                f"There is no model or endpoint named {name[:200]!r}. {suggest(name[:200], known)}"
            )

    async def _from_history(
        self, keys: list[Key], after: int, read: Collection[str], wanted: Filter | None
    ) -> tuple[list[list[str]], int]:
        """Return the history's entries that the logs in `read` lack, and the last event's number.

        These are requests that the ingress answered itself, or whose replica is unreachable.
        """
        try:
            about = [name for _, name in keys]
            events = await self._history.ask("events_of", keys, after, about=about)
        except Unavailable:  # Still return the logs, which may explain why control is down.
            return [], after
        entries = [_entry(name, event) for name, event in events if event["replica"] not in read]
        return (
            [each for each in entries if not wanted or wanted.matches("\n".join(each).encode())],
            max((event["number"] for _, event in events), default=after),
        )


def _entry(name: str, event: dict[str, Any]) -> list[str]:
    shown = {key: value for key, value in event.items() if key != "number" and value is not None}
    level, text = request_log.level_of(event), request_log.text_of(shown)
    return logs.as_lines(name, level, event["time"], text)


def _filter(query: dict[str, str]) -> Filter | None:
    if query.get("errors", "false") not in ("true", "false"):
        raise BadRequest("errors must be true or false.")
    if "id" in query and not 0 < len(query["id"]) <= _LONGEST_ID:
        raise BadRequest(f"id must have from 1 to {_LONGEST_ID} characters.")
    wanted = Filter(query.get("id"), query.get("errors") == "true")
    return wanted if wanted.id or wanted.only_errors else None


def _positions(after: str) -> tuple[dict[str, int | None], set[str]]:
    """Each replica's offset, and the replicas whose logs were out of reach."""
    starts, told = {}, set()
    for text in filter(None, after.split(".")):
        if not (found := _POSITION.fullmatch(text)):
            raise BadRequest("after must be the `next` of an earlier reply.")
        starts[found[1]] = int(found[2]) if found[2] else None
        if found[3]:
            told.add(found[1])
    return starts, told
