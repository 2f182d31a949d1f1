"""Routes, which Starlette matches, and their description as OpenAPI."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial, update_wrapper
from importlib import metadata
from typing import Any, Literal

from starlette import convertors, routing

from ...configs.keys import Right
from ...handlers import Request, RequestError, Response
from ...handlers.errors import MethodNotAllowed, NotFound
from ..requests.rights import Rights
from . import web
from .caller import Caller

_ANY_BODY = {"content": {"*/*": {"schema": {"type": "string", "format": "binary"}}}}

_HOW_TO_CALL = "Call a model with POST /models/NAME/invoke"

INVOKE_STATUSES = {
    200: "The model's answer",
    400: "The request is malformed",
    404: "No such model",
    408: "The body stalled",
    413: "The body is over max_body_mb",
    500: "The model failed",
    502: "The model's process ended",
    503: "The model is loading, failed to load, or is overloaded",
    504: "No answer within timeout_s",
}


class _Subpath(convertors.PathConvertor):
    """Matches nothing, or a slash and all that follows it."""

    regex = "(?s:/.*)?"


convertors.register_url_convertor("subpath", _Subpath())


class Route(routing.Route):
    """Calls `serve(caller, request, *path_parameters)`, whose docstring is the route's summary.

    `inputs` says of each further parameter whether it is a "header" or in the "query". An
    `open_ended` route takes any method and any path below it, which is its last parameter.

    The caller's key must have `right`, which by default is "read" for a GET and else "deploy". It
    must also cover the path's parameter `name`. A route that finds names elsewhere checks them, or
    looks them up in `VisibleModels`. A route with an `owner` exists only for that name's keys.
    """

    def __init__(
        self,
        method: str,
        template: str,
        serve: Callable[..., Awaitable[Response]],
        statuses: Mapping[int, str],
        inputs: Mapping[str, str] | None = None,
        open_ended: bool = False,
        any_method: bool = False,
        right: Right | Literal["by method"] | None = "by method",
        owner: str | None = None,
    ) -> None:
        path = template + "{subpath:subpath}" if open_ended else template
        super().__init__(path, serve, methods=[] if open_ended or any_method else [method])
        self.method, self.template, self.statuses = (
            method,
            template.replace(":path}", "}"),
            statuses,
        )
        in_path = [name for name in self.param_convertors if name != "subpath"]
        self.inputs = dict.fromkeys(in_path, "path") | dict(inputs or {})
        by_method = "read" if method == "GET" else "deploy"
        self.right: Right | None = by_method if right == "by method" else right
        self.owner = owner

    def called(self, parameters: Mapping[str, str]) -> str | None:
        """The name that an invocation is for, unless the route finds it elsewhere."""
        return self.owner or parameters.get("name") or parameters.get("model")

    def is_seen_with(self, rights: Rights) -> bool:
        return self.owner is None or rights.covers(self.owner)


def bind(
    name: str, serve: Callable[..., Awaitable[Response]]
) -> Callable[..., Awaitable[Response]]:
    """Binds the name of a route's owner, and keeps the docstring for OpenAPI."""
    return update_wrapper(partial(serve, name), serve)


class Protocol:
    """A group of routes for one kind of client, with the format of their errors."""

    routes: Sequence[Route]  # read for each request, so a protocol may replace them

    def formats_errors(self, path: str) -> bool:
        """Whether errors on this path have this protocol's format, instead of the server's."""
        return False

    def error_response(self, error: RequestError, request_id: str) -> Response:
        return web.error_response(error, request_id)


def dispatch(routes: Iterable[Route], caller: Caller, request: Request) -> Awaitable[Response]:
    """Calls the first route that matches, if the caller's key allows that."""
    scope, methods = {"type": "http", "method": request.method, "path": request.path or "/"}, []
    for route in routes:
        match, found = route.matches(scope)
        if match is routing.Match.NONE or not route.is_seen_with(caller.rights):
            continue
        if match is routing.Match.FULL:
            parameters = found["path_params"]
            if route.right == "invoke":
                caller.calls(route.called(parameters), route.template)
            if route.right:
                caller.rights.require(route.right, parameters.get("name"))
            return route.endpoint(caller, request, *parameters.values())
        methods.append(route.method)
    if methods:
        hint = f" {_HOW_TO_CALL}." if request.method == "POST" else ""
        raise MethodNotAllowed(
            f"This route takes {' or '.join(methods)}, not {request.method}.{hint}"
        )
    raise NotFound(
        f"There is no route {request.path[:200] or '/'!r}. {_HOW_TO_CALL}; GET /models lists them."
    )


def name_called(routes: Iterable[Route], method: str, path: str) -> str | None:
    """Return the name that a request was for, if it was refused before it was dispatched.

    A POST that matches no route is named by its path.
    """
    scope, is_known = {"type": "http", "method": method, "path": path or "/"}, False
    for route in routes:
        match, found = route.matches(scope)
        if match is routing.Match.FULL:
            return route.called(found["path_params"]) if route.right == "invoke" else None
        is_known |= match is routing.Match.PARTIAL
    return path if method == "POST" and not is_known else None


def openapi(routes: Iterable[Route]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.template, {})[route.method.lower()] = {
            "summary": route.endpoint.__doc__,
            "parameters": [
                {
                    "name": name,
                    "in": place,
                    "required": place == "path",
                    "schema": {"type": "string"},
                }
                for name, place in route.inputs.items()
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
