"""Describes an endpoint, hiding the members that the caller's key may not see."""

from typing import Any

from ..requests.rights import Rights
from .models import Router

_HIDDEN = "(hidden)"
_HIDDEN_ERROR = "There is an error, which only a key with all of the endpoint's members can read."


def of_endpoint(router: Router, name: str, rights: Rights) -> dict[str, Any]:
    found = router.describe(name)
    if rights.has_all_names:
        return found
    if all(map(rights.covers, [*router.endpoints[name].references, *found["models"]])):
        return found

    def shown(member: str) -> str:
        return member if rights.covers(member) else _HIDDEN

    for part in [found, found.get("shadow") or {}, *found.get("variants", {}).values()]:
        if part.get("model"):
            part["model"] = shown(part["model"])
    if "pipeline" in found:
        found["pipeline"] = list(map(shown, found["pipeline"]))
    if "targets" in found:
        found["targets"] = {target: shown(member) for target, member in found["targets"].items()}
    found["models"] = {
        each: state for each, state in found["models"].items() if rights.covers(each)
    }
    found["lastError"] = found["lastError"] and _HIDDEN_ERROR
    return found
