"""The route that `rehost logs` reads.

A caller follows a log by asking again with the last reply's `next`. An open stream would hold up
every stop and update of the ingress, and would end with it.
"""

import asyncio
import re
from urllib.parse import parse_qsl

from ...configs.keys import API_KEY_VARIABLE
from ...handlers import Request, Response
from ...handlers.errors import BadRequest, Forbidden
from ..cluster import replica_logs
from ..requests.rights import Rights
from . import web
from .caller import Caller
from .control import Control
from .models import Models
from .routing import Protocol, Route
from .visible import VisibleModels

_DEFAULT_LINES = 200
_OUT_OF_REACH = "The rest of this log is out of reach. Its node may have gone."
# In `next`, a replica's offset is followed by this mark once the caller has been told so.
_TOLD = "x"
_POSITION = re.compile(rf"(\w+)-(\d{{0,18}})({_TOLD}?)", re.ASCII)


class LogsApi(Protocol):
    def __init__(self, models: Models, control: Control) -> None:
        self._models, self._control, self._readers = models, control, replica_logs.Readers()
        statuses = {200: "Lines, and `next` to give as `after` for later ones", 404: "No such name"}
        inputs = {"lines": "query", "after": "query"}
        self.routes = [Route("GET", "/control/names/{name}/logs", self._read, statuses, inputs)]

    async def _read(self, caller: Caller, request: Request, name: str) -> Response:
        """Give the last lines of each replica of a model or of the ingress."""
        if caller.rights.is_anonymous:  # Logs may hold other callers' data.
            raise Forbidden(
                "With no key, logs are shown only to a caller who is known to be on the server's "
                f"own machine. Set {API_KEY_VARIABLE} before Ray starts."
            )
        await self._require_own_model(name, caller.rights)
        query = dict(parse_qsl(request.query, keep_blank_values=True))
        last = web.count(query, "lines") or _DEFAULT_LINES
        starts, told = _positions(query.get("after", ""))
        if not (replicas := await asyncio.to_thread(replica_logs.replicas, name)):
            # This raises unless the model has yet to start a replica.
            await VisibleModels(self._models, caller.rights).named(name)
        unseen = 0 if "after" in query else None  # A replica that is new is read from its start.
        excerpts = await asyncio.gather(
            *[self._readers.read(each, starts.get(each.id, unseen), last) for each in replicas]
        )
        logs, positions = [], []
        for replica, excerpt in zip(replicas, excerpts, strict=True):
            if excerpt:
                lines, position = excerpt.lines, excerpt.end
            else:
                lines = [] if replica.id in told else [_OUT_OF_REACH]
                position = f"{starts.get(replica.id) or ''}{_TOLD}"
            positions.append(f"{replica.id}-{position}")
            is_canary = replica.application != name
            logs.append({"replica": replica.id, "canary": is_canary, "lines": lines})
        has_more = any(each and each.has_more for each in excerpts)
        return web.json_response({"logs": logs, "next": ".".join(positions), "more": has_more})

    async def _require_own_model(self, name: str, rights: Rights) -> None:
        """A key's pattern may also fit the ingress, a canary or an application that is no model."""
        if not (rights.has_all_names or name in self._models.states):
            # Control knows a model that never loaded too, and raises for any other name.
            await self._control.call("history", name=name, kind="model", rights=rights)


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
