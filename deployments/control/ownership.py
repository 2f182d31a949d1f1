"""Keeps a change within the names of its author's key. No refusal names another key's names."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from ...configs.endpoint import Endpoint
from ...configs.keys import KEY_ROUTE
from ...handlers.errors import BadRequest, Conflict, Forbidden
from ..requests.rights import Rights
from . import endpoints
from .records import Record, Records

# A model's route is served by Serve's proxy, which would take these from the ingress.
INGRESS_ROUTES = frozenset(
    {
        "/-", "/control", "/endpoints", "/execution-parameters", "/explanations", "/invocations",
        "/metrics", "/models", "/openapi.json", "/ping", "/predictions", "/torchserve",
        "/v1", "/v2",
    }
)  # fmt: skip


def own(records: Records, rights: Rights) -> Records:
    """The key's records themselves, and not copies."""
    return {key: record for key, record in records.items() if rights.covers(record.name)}


def require_own_members(records: Records, name: str, rights: Rights) -> None:
    """The endpoint's wanted revision may lead only to the key's names, also through others."""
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
    """For a route_prefix that is new to its name."""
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
