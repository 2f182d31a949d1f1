"""A route table that both dispatches requests and describes itself as OpenAPI."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata
from typing import Any

from ..handlers import Request
from ..handlers.errors import MethodNotAllowed, NotFound
from . import web

_ANY_BODY = {"content": {"*/*": {"schema": {"type": "string", "format": "binary"}}}}

_HOW_TO_CALL = "Call a model with POST /models/NAME/invoke"


@dataclass(frozen=True)
class Route:
    method: str
    template: str
    serve: Callable[..., Awaitable[web.Answer]]  # its docstring is the route's summary
    statuses: Mapping[int, str]
    inputs: Mapping[str, str] = field(default_factory=dict)  # name: "header" or "query"
    # The model chooses which methods, and which paths below this one, it takes.
    open_ended: bool = False

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        escaped = re.escape(self.template).replace(re.escape("{name}"), "([^/]+)")
        return re.compile(escaped + "(/.*|)" * self.open_ended, re.DOTALL)


def dispatch(
    routes: Sequence[Route], incoming: web.Incoming, request: Request
) -> Awaitable[web.Answer]:
    methods = []
    for route in routes:
        if found := route.pattern.fullmatch(request.path):
            if route.open_ended or route.method == request.method.replace("HEAD", "GET"):
                return route.serve(incoming, request, *found.groups())
            methods.append(route.method)
    if methods:
        hint = f" {_HOW_TO_CALL}." * (request.method == "POST")
        raise MethodNotAllowed(
            f"This route takes {' or '.join(methods)}, not {request.method}.{hint}"
        )
    raise NotFound(
        f"There is no route {request.path[:200] or '/'!r}. {_HOW_TO_CALL}; GET /models lists them."
    )


def openapi(routes: Sequence[Route]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        inputs = {**({"name": "path"} if "{name}" in route.template else {}), **route.inputs}
        paths.setdefault(route.template, {})[route.method.lower()] = {
            "summary": route.serve.__doc__,
            "parameters": [
                {
                    "name": name,
                    "in": place,
                    "required": place == "path",
                    "schema": {"type": "string"},
                }
                for name, place in inputs.items()
            ],
            **({"requestBody": _ANY_BODY} if route.method == "POST" else {}),
            "responses": {
                str(code): {"description": text} for code, text in route.statuses.items()
            },
        }
    return {
        "openapi": "3.0.3",
        "info": {"title": "rehost", "version": metadata.version("rehost")},
        "paths": paths,
        "components": {"securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"apiKey": []}],
    }
