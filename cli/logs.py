"""`rehost logs`."""

import time
from contextlib import suppress
from typing import Any

from . import output
from .ingress import Ingress, Unavailable, path_of

_POLL_S = 1


def run(
    name: str, url: str, follow: bool, lines: int, errors: bool, request_id: str | None
) -> None:
    query = {"lines": lines, "id": request_id, "errors": "true" if errors else None}
    is_filtered = errors or request_id is not None
    ingress, after, is_away = Ingress(url), None, False
    with suppress(KeyboardInterrupt):
        while True:
            try:
                found = ingress.get(path_of(name, "logs", after=after, **query), "logs")
            except Unavailable as error:
                if not follow or after is None:
                    raise
                if not is_away:
                    output.note(f"{error.message} Retrying.")
                is_away = True
            else:
                if after is None and not found["logs"]:
                    output.note(f"{name} has not started a replica yet.")
                elif after is None and is_filtered and not any(e["lines"] for e in found["logs"]):
                    output.note(f"No line of the log of {name} matches.")
                _show(found["logs"])
                after, is_away = found["next"], False
                if found["more"]:
                    continue
                if not follow:
                    return
            time.sleep(_POLL_S)


def _show(logs: list[dict[str, Any]]) -> None:
    for log in logs:
        label = f"{log['replica']} (canary)" if log["canary"] else log["replica"]
        for line in log["lines"]:
            output.say(f"{label} {line}")
