from types import SimpleNamespace

import pytest
from openapi_spec_validator import validate
from rehost.deployments.protocols.routing import Route, dispatch, openapi
from rehost.deployments.requests.rights import Rights
from rehost.handlers import Request, RequestError


def route(method, template, **more):
    def serve(caller, request, *parameters):
        """A summary."""
        return template, *parameters

    return Route(method, template, serve, {200: "Done"}, **more)


CALLER = SimpleNamespace(rights=Rights())
ROUTES = [
    route("POST", "/models/{name}/invoke", open_ended=True),
    route("GET", "/models/{name}", inputs={"live": "query"}),
    route("DELETE", "/models/{name}"),
    route("POST", "/v1/{name}:predict", any_method=True),
    route("GET", "/v1/{owner}/{name}"),
    route("POST", "/a.b+", open_ended=True),
]


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("POST", "/models/a/invoke", ("/models/{name}/invoke", "a", "")),
        ("PATCH", "/models/a/invoke/b/\nc", ("/models/{name}/invoke", "a", "/b/\nc")),
        ("HEAD", "/models/é", ("/models/{name}", "é")),
        ("PUT", "/v1/a:b:predict", ("/v1/{name}:predict", "a:b")),
        ("GET", "/v1/a/b", ("/v1/{owner}/{name}", "a", "b")),
        ("GET", "/a.b+/c", ("/a.b+", "/c")),
    ],
)
def test_a_route_gets_its_path_parameters_in_order(method, path, expected):
    assert dispatch(ROUTES, CALLER, Request(method=method, path=path)) == expected


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/models/a", 405, "takes GET or DELETE, not POST. Call a model with"),
        ("/models/a/invoked", 404, "no route '/models/a/invoked'"),
        ("/models/a/invoke\n", 404, "no route"),
        ("/aXb", 404, "no route"),
        ("", 404, "no route '/'"),
    ],
)
def test_an_unknown_path_or_method_is_named(path, status, message):
    with pytest.raises(RequestError, match=message) as raised:
        dispatch(ROUTES, CALLER, Request(method="POST", path=path))
    assert raised.value.status == status


def test_the_description_has_each_template_with_its_parameters():
    validate(described := openapi(ROUTES))
    for template, method, expected in [
        ("/models/{name}/invoke", "post", [("name", "path")]),
        ("/models/{name}", "get", [("name", "path"), ("live", "query")]),
    ]:
        found = described["paths"][template][method]
        assert [(each["name"], each["in"]) for each in found["parameters"]] == expected
        assert found["summary"] == "A summary."
