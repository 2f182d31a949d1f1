"""The route that `rehost logs` reads.

A caller follows a log by asking again with the last reply's `next`. An open stream would hold up
every stop and update of the ingress, and would end with it.
"""

import asyncio
import re
from urllib.parse import parse_qsl

from ...handlers import Request, Response
from ...handlers.errors import BadRequest, Forbidden
from ..cluster import replica_logs
from . import access, web
from .caller import Caller
from .models import Models
from .routing import Protocol, Route

_DEFAULT_LINES = 200
_OUT_OF_REACH = "The rest of this log is out of reach. Its node may have gone."
# In `next`, a replica's offset is followed by this mark once the caller has been told so.
_TOLD = "x"
_POSITION = re.compile(rf"(\w+)-(\d{{0,18}})({_TOLD}?)", re.ASCII)


class LogsApi(Protocol):
    def __init__(self, models: Models) -> None:
        self._models, self._readers = models, replica_logs.Readers()
        statuses = {200: "Lines, and `next` to give as `after` for later ones", 404: "No such name"}
        inputs = {"lines": "query", "after": "query"}
        self.routes = [Route("GET", "/control/names/{name}/logs", self._read, statuses, inputs)]

    async def _read(self, caller: Caller, request: Request, name: str) -> Response:
        """Give the last lines of each replica of a model or of the ingress."""
        if caller.is_anonymous:  # Logs may hold other callers' data.
            raise Forbidden(
                "With no key, logs are shown only to a caller who is known to be on the server's "
                f"own machine. Set {access.KEY_VARIABLE} before Ray starts."
            )
        query = dict(parse_qsl(request.query, keep_blank_values=True))
        last = web.count(query, "lines") or _DEFAULT_LINES
        starts, told = _positions(query.get("after", ""))
        if not (replicas := await asyncio.to_thread(replica_logs.replicas, name)):
            await self._models.named(name)  # It raises unless the model has yet to start one.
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
