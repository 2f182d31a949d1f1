"""The ingress's JSON routes, as the commands that watch and change a server call them."""

import json
from typing import Any
from urllib.parse import quote, urlencode

from .client import Client, require_reached
from .output import Unable

_TIMEOUT_S = 60
_NAMES = "/control/names"


class Unavailable(Unable):
    """The server is away or busy, and may answer later."""


class Ingress:
    def __init__(self, url: str) -> None:
        self.url, self._client = url.rstrip("/"), Client(_TIMEOUT_S)

    def get(self, path: str, key: str) -> dict[str, Any]:
        return self.call("GET", path, key)

    def names(self) -> dict[str, Any]:
        """Each name's record, and the state of the store."""
        return self.get(_NAMES, "names")

    def call(self, method: str, path: str, key: str, body: Any = None) -> dict[str, Any]:
        """Returns the reply, which must have `key`. Raises `Unable` with the server's reason."""
        content = None if body is None else json.dumps(body, default=str).encode()
        headers = {"content-type": "application/json"}
        reply = self._client.send(self.url + path, content, headers, method)
        try:
            require_reached(reply, self.url)
        except Unable as error:
            raise (Unable if reply.status else Unavailable)(error.message) from None
        try:
            found = dict(json.loads(reply.body))
        except (ValueError, TypeError):
            found = {}
        if reply.status == 200 and key in found:
            return found
        kind = Unavailable if reply.status >= 500 else Unable
        message = found.get("message") if reply.status != 200 and "type" in found else None
        if isinstance(message, str) and not message.startswith("There is no route"):
            raise kind(message.rpartition(" (request ")[0] or message)
        raise kind(
            f"{self.url}{path.partition('?')[0]} answered {reply.status}, and not as this release "
            "of rehost does. Give the address of rehost's ingress as --url."
        )


def path_of(name: str, action: str = "", **query: str | int | None) -> str:
    """The route for one name. Parameters that are None are left out."""
    if action == "logs":  # `logs` also accepts a route, or a name on the Hub.
        name = name.strip("/") or name
    if {"", ".", ".."} & set(name.split("/")) or ("/" in name and action != "logs"):
        raise Unable(f"{name!r} is not a name. `rehost status` lists them.")
    given = urlencode({key: value for key, value in query.items() if value is not None})
    path = f"{_NAMES}/{quote(name, errors='surrogateescape')}/{action}".rstrip("/")
    return f"{path}?{given}" if given else path
