"""Restricts a change to the names of the caller's key. Errors never reveal other keys' names."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from ...configs.endpoint import Endpoint
from ...configs.keys import KEY_ROUTE
from ...handlers.errors import BadRequest, Conflict, Forbidden
from ..requests.rights import Rights
from . import endpoints
from .records import Record, Records

# Serve's proxy serves a model's route directly, so a model on one of these would hide the ingress's
# own route.
INGRESS_ROUTES = frozenset(
    {
        "/-", "/control", "/endpoints", "/execution-parameters", "/explanations", "/invocations",
        "/metrics", "/models", "/openapi.json", "/ping", "/predictions", "/torchserve",
        "/v1", "/v2",
    }
)  # fmt: skip


def own(records: Records, rights: Rights) -> Records:
    """Return the records that the key covers.

    They are not copies, so edits change the originals.
    """
    return {key: record for key, record in records.items() if rights.covers(record.name)}


def require_own_members(records: Records, name: str, rights: Rights) -> None:
    """Refuse an endpoint that would route, directly or not, to a name outside the caller's key."""
    if rights.has_all_names or name not in (wanted := endpoints.wanted(records)):
        return
    for member in wanted[name].references:
        rights.require_name(member)
    for known in (wanted, endpoints.serving(records) | {name: wanted[name]}):
        if not all(map(rights.covers, _members(name, known, {name}))):
            raise Forbidden(
                f"{name} would lead, through another endpoint, to a name that is not among the "
                f"`names` of the key {rights.key}."
            )


def require_own_route(records: Records, route: str | None, rights: Rights) -> None:
    """Check that the caller's key may give a name this new `route_prefix`."""
    if not route:
        return
    path, first = PurePosixPath(route), "/" + route.split("/")[1]
    if first == KEY_ROUTE:
        raise BadRequest(f"The route {route} is where callers send their keys. Choose another.")
    if rights.has_all_names and not rights.is_anonymous:
        return
    if first in INGRESS_ROUTES:
        raise Forbidden(f"The route {route} lies among the ingress's own. Choose another.")
    if not rights.covers(first[1:]):
        raise Forbidden(
            f"The route {route} must start with one of the `names` of the key {rights.key}: "
            f"{', '.join(rights.patterns)}."
        )
    others = [each for each in records.values() if not rights.covers(each.name)]
    for other in (route for each in others for route in _routes(each)):
        if path.is_relative_to(other) or PurePosixPath(other).is_relative_to(path):
            raise Conflict(f"The route {route} overlaps one that is taken. Choose another.")


def require_unused_by_others(records: Records, record: Record, rights: Rights) -> None:
    for known in (endpoints.serving(records), endpoints.wanted(records)):
        if record.wanted and not all(map(rights.covers, endpoints.leading_to(record, known))):
            raise Conflict(
                f"An endpoint that is not among the `names` of the key {rights.key} leads to the "
                f"{record.kind} {record.name}. Ask the server's operator to change it first."
            )


def _members(name: str, known: Mapping[str, Endpoint], seen: set[str]) -> Iterator[str]:
    for member in known[name].references if name in known else ():
        if member not in seen:
            seen.add(member)
            yield member
            yield from _members(member, known, seen)


def _routes(record: Record) -> list[str]:
    revisions = filter(None, (record.serving, record.wanted, record.wanted_canary))
    routes = [each.entry.get("route_prefix") for each in revisions]
    return [route for route in routes if route and route != "/"]
