"""What each key can see and call, on every route of the ingress."""

import asyncio
import re
from functools import wraps
from urllib.parse import quote

import pytest
from rehost.configs import ConfigError, IngressArgs
from rehost.deployments.cluster import keys as published
from rehost.deployments.protocols.access import Access, Network
from rehost.deployments.replica import access as of_replica
from rehost.deployments.requests import targets
from rehost.handlers import Request
from rehost.handlers.errors import Forbidden, Unauthorized
from support.keyed import Keyed
from support.simulated_serve import World, entry

TEAM, CALLER, READER, DEPLOYER, ALL = "t/e+a%m?=#", "caller-key", "reader-key", "deployer", "sesame"
VALUES = {"TEAM": TEAM, "CALLER": CALLER, "READER": READER, "DEPLOYER": DEPLOYER}
KEYS = {
    "team": {"from_env": "TEAM", "may": ["invoke", "deploy"], "names": ["churn*", "ingr*"]},
    "caller": {"from_env": "CALLER", "may": ["invoke"], "names": ["churn*"]},
    "reader": {"from_env": "READER", "may": ["read"], "names": ["churn*"]},
    "deployer": {"from_env": "DEPLOYER", "may": ["deploy"], "names": ["churn*"]},
}
IN_PATH = f"/key/{quote(TEAM, safe='')}"
MODELS = {"churn": entry("good-1") | {"route_prefix": "/churn"}}
ENDPOINTS = {"churn-all": {"model": "churn", "route_prefix": "/churn-all"}}
OTHER_MODELS = {
    "fraud": entry("good-2") | {"route_prefix": "/fraud"},
    "fraud-hub": {"args": {"source": "hf://bank/good-3"}},
    "fraud-many": entry("good-4", multi_model=True),
}
OTHER_ENDPOINTS = {"fraud-all": {"model": "fraud", "route_prefix": "/fraud-all"}}
# The hosting API's operations check their own rights.
NEEDING_NO_RIGHT = {"/ping", "/openapi.json", "/churn/ping", "/fraud/ping", "/"} | {
    "/ui",
    "/ui/{file}",
    "/v2/health/live",
    "/v2/health/ready",
    "/v2/models/{model}/ready",
    "/v2/models/{model}/versions/{version}/ready",
}


def in_a_loop(test):
    return wraps(test)(lambda **given: asyncio.run(test(**given)))


@pytest.fixture
def server(tmp_path, monkeypatch):
    worlds = []
    for name, value in (VALUES | {"REHOST_API_KEY": ALL}).items():
        monkeypatch.setenv(name, value)

    def server(models=MODELS | OTHER_MODELS, endpoints=ENDPOINTS | OTHER_ENDPOINTS):
        worlds.append(world := World(tmp_path / str(len(worlds))))
        world.serve_deploy(endpoints, **models)
        world.settle()
        return Keyed(world, monkeypatch, keys=KEYS)

    yield server
    for world in worlds:
        world.ledger.close()


def all_routes(ingress):
    return [*ingress._models_routes.along("/fraud"), *ingress._routes("/churn")]


def filled(route, name):
    return re.sub(r"\{\w+\}", name, route.template)


def without_times(answer):
    return answer.status, re.sub(
        r'"(createdAt|now|start|firstAt|lastAt)": ?[\d.]+', "", answer.text
    )


@in_a_loop
async def test_no_reply_depends_on_what_other_keys_have(server):
    shared, alone = server(), server(MODELS, ENDPOINTS)
    names = [*OTHER_MODELS, *OTHER_ENDPOINTS, "frau", "good-2", "bank/good-3", "churn-none"]
    routes = all_routes(shared)
    assert len(routes) > 40
    for route in routes:
        for name in names:
            body = {"model": name, "model_name": name, "url": "s3://elsewhere/a"}
            for path, headers in [
                (filled(route, name), {}),
                (filled(route, "churn-none"), {targets.MODEL: name}),
            ]:
                call = None, route.method, IN_PATH + path, body, headers
                answers = [without_times(await each.send(*call)) for each in (shared, alone)]
                assert answers[0] == answers[1], call


@in_a_loop
async def test_every_route_needs_a_key_with_its_right(server):
    ingress = server()
    routes = all_routes(ingress)
    assert {route.template for route in routes if not route.right} <= NEEDING_NO_RIGHT
    lacking = {"invoke": [READER, DEPLOYER], "read": [CALLER], "deploy": [CALLER, READER], None: []}
    for route in routes:
        path = filled(route, "churn")
        for start in (
            ("", "/key/wrong", "/key/") if path != "/ping" and not path.startswith("/ui") else ()
        ):
            answer = await ingress.send(None, route.method, start + path)
            assert (answer.status in (401, 403), "missing or wrong" in answer.text) == (True, True)
        for key in lacking[route.right] if "fraud" not in path else ():
            answer = await ingress.send(None, route.method, f"/key/{key}{path}")
            assert (answer.status, f"may not {route.right}" in answer.text) == (403, True), path


@in_a_loop
async def test_the_consoles_address_leads_to_nothing_else_without_a_key(server):
    for ingress, start in [
        (server({"churn": entry("good-1") | {"route_prefix": "/ui"}}, {}), "/key/wrong"),
        (server(MODELS, {"churn-e": {"model": "churn", "route_prefix": "/ui"}}), ""),
    ]:
        for path in ("/ui", "/ui/app.js"):
            assert (await ingress.send(None, "GET", start + path)).status == 401
        assert (await ingress.send(None, "GET", f"{IN_PATH}/ui")).json["by"] == "churn"
    for path in ("/ui/__init__.py", "/ui/..", "/ui/%2E%2E%2Fbuilders.py"):
        assert (await server().send(None, "GET", path)).status in (401, 404)


@in_a_loop
async def test_a_refused_key_shows_in_the_models_lines_and_not_to_another_team(server):
    ingress = server()
    for key, name in [("wrong", "fraud"), (TEAM, "fraud"), (TEAM, "churn-old"), (ALL, "fraud-old")]:
        await ingress.send(key, "POST", f"/endpoints/{name}/invocations")
    lines = (await ingress.send(ALL, "GET", "/control/names/fraud/requests")).json["requests"]
    assert [(each["status"], each["key"]) for each in lines] == [(403, "team"), (401, None)]
    unknown = (await ingress.send(READER, "GET", "/control/figures")).json["unknownNames"]
    assert [(each["name"], each["lastKey"]) for each in unknown] == [("churn-old", "team")]


@in_a_loop
async def test_a_key_calls_its_model_in_every_protocol(server):
    ingress = server()
    for path, below in {
        "/models/churn/invoke/a%20b": "/a b",
        "/models/churn-all/invoke": "",
        "/invocations": "",
        "/invocations?model_name=good-1": "",
        "/endpoints/churn-all/invocations": "",
        "/predictions/churn": "",
        "/v1/embeddings": "/v1/embeddings",
        "/churn-all/more": "/more",
        "/churn/invocations": "",
        "/churn/more": "/more",
    }.items():
        headers = {
            "authorization": "AWS4-HMAC-SHA256 Credential=a",
            "x-amz-security-token": "of-aws",
            "referer": f"http://localhost{IN_PATH}/page",
        }
        answer = await ingress.send(None, "POST", IN_PATH + path, {"model": "churn"}, headers)
        assert (answer.json["by"], answer.json["path"]) == ("churn", below)
        assert not headers.keys() & answer.json["headers"].keys()
    other = {"x-amzn-sagemaker-custom-attributes": "s3://bucket/key/features"}
    answer = await ingress.send(None, "POST", f"{IN_PATH}/models/churn/invoke", {}, other)
    assert other.items() <= answer.json["headers"].items()
    assert "authorization" not in (await ingress.send(CALLER, "POST", "/invocations")).text
    assert (await ingress.send(None, "GET", f"/key/{CALLER}/churn/ping")).status == 200
    assert (
        "Did you mean 'churn'" in (await ingress.send(TEAM, "POST", "/models/churns/invoke")).text
    )


@in_a_loop
async def test_lists_have_the_keys_names_and_no_others(server):
    ingress = server()
    lists = "models endpoints v1/models torchserve/models control/names metrics openapi.json"
    lists += " control/figures"
    for path in lists.split():
        own, whole = [(await ingress.send(key, "GET", f"/{path}")).text for key in (READER, ALL)]
        assert ("churn" in own, "fraud" in own, "fraud" in whole) == (True, False, True), path


@in_a_loop
async def test_an_endpoint_that_lacks_its_model_suggests_none_of_another_key(server):
    ingress = server(OTHER_MODELS, {"churn-e": {"model": "churn-fraught"}})
    for method, path in [("POST", "/models/churn-e/invoke"), ("GET", "/endpoints/churn-e")]:
        text = (await ingress.send(TEAM, method, path)).text
        assert ("which does not exist" in text, "fraud" in text) == (True, False)


@in_a_loop
async def test_a_pattern_does_not_reach_the_log_of_the_ingress(server):
    ingress = server()
    assert (await ingress.send(TEAM, "GET", "/control/names/churn/logs")).status == 200
    answer = await ingress.send(TEAM, "GET", "/control/names/ingress/logs")
    assert (answer.status, "Nothing is deployed as" in answer.text) == (404, True)


@pytest.mark.parametrize(
    "endpoint",
    [
        {"model": "fraud"},
        {"model": "fraud-all"},
        {"variants": {"a": {"model": "fraud"}}},
        {"pipeline": ["churn", "fraud"]},
        {"targets": {"a": "fraud"}, "shadow": {"model": "fraud-gone"}},
    ],
    ids=str,
)
@in_a_loop
async def test_members_that_the_operator_chose_answer_but_are_not_shown(server, endpoint):
    ingress = server(endpoints=OTHER_ENDPOINTS | {"churn-e": endpoint})
    headers = {targets.COMPONENT: "a"} if "targets" in endpoint else {}
    answer = await ingress.send(TEAM, "POST", "/models/churn-e/invoke", headers=headers)
    assert answer.json["by"] == "fraud"
    for path in ("/endpoints", "/endpoints/churn-e", "/models/churn-e"):
        own, whole = [(await ingress.send(key, "GET", path)).text for key in (TEAM, ALL)]
        assert ("(hidden)" in own, "fraud" in own, "fraud" in whole) == (True, False, True)


@pytest.mark.parametrize("ending", ["", "/"])
@pytest.mark.parametrize(("region", "found"), [("eu-west-2", "eu-west-2"), ("a:b", "us-east-1")])
@in_a_loop
async def test_the_hosting_api_learns_the_key_and_the_region(server, ending, region, found):
    ingress = server()
    headers = {
        "x-amz-target": "SageMaker.ListModels",
        "authorization": f"AWS4-HMAC-SHA256 Credential=id/20270101/{region}/sagemaker/aws4_request",
    }
    assert (await ingress.send(None, "POST", IN_PATH + ending, {}, headers)).status == 200
    (call,) = ingress.control.calls
    assert (call.rights.key, call.region) == ("team", found)
    refused = await ingress.send(None, "POST", f"/key/wrong{ending}", {}, headers)
    assert (refused.status, '"__type": "AccessDenied' in refused.text) == (403, True)


@pytest.mark.parametrize(
    ("change", "variables", "message"),
    [
        ({}, {"TEAM": ""}, "keys.team .* TEAM, which is unset or empty"),
        ({"from_env": "NOT_EXPORTED"}, {}, "unset or empty"),
        ({}, {"TEAM": "value-1\n"}, "line break"),
        ({}, {"TEAM": CALLER}, "keys.caller .* same value as the key team"),
        ({}, {"REHOST_API_KEY": TEAM}, "same value as REHOST_API_KEY"),
        ({"from_env": "REHOST_STATE_KEY"}, {}, "the server's own"),
        ({"may": ["write"]}, {}, "'invoke', 'read' or 'deploy'"),
        ({"names": []}, {}, "keys.team.names"),
        ({"names": ["a, b"]}, {}, "stands for any text"),
    ],
)
def test_a_key_that_cannot_work_is_a_config_error(monkeypatch, change, variables, message):
    for name, value in (VALUES | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message) as caught:
        Access(Network(set), parsed(KEYS | {"team": KEYS["team"] | change}))
    assert not any(value in str(caught.value) for value in (TEAM, CALLER))


def parsed(keys):
    return IngressArgs.parse({"keys": keys}).keys


def test_no_key_is_taken_from_a_path_that_haproxy_logs(monkeypatch):
    monkeypatch.setenv("REHOST_API_KEY", ALL)
    with pytest.raises(Forbidden, match="RAY_SERVE_HAPROXY_RETRY_ON"):
        Access(Network(set, proxy_logs_paths=True), {}).check(Request(), None, ALL.encode())


@in_a_loop
async def test_a_models_own_route_follows_the_keys_and_is_never_left_open(monkeypatch):
    async def call(key, name="churn"):
        request = Request(headers={"authorization": f"Bearer {key}"})
        rights = await routes[name].rights(request, {"client": ("127.0.0.1", 5000)}, None)
        routes[name].require(rights, "invoke")
        return request.headers

    for name, value in (VALUES | {"REHOST_ALLOW_ANONYMOUS": "1"}).items():
        monkeypatch.setenv(name, value)
    keys = parsed(KEYS)
    monkeypatch.setattr(published, "learn", lambda: dict(keys))
    monkeypatch.setattr(of_replica, "_FRESH_S", -1)
    monkeypatch.setattr(of_replica, "_ANSWER_S", 60)
    routes = {name: of_replica.ModelAccess(name, Network(set), {}) for name in ("churn", "fraud")}
    assert await call(CALLER) == {}
    for arguments, message in [
        ([""], "missing"),
        ([READER], "may not"),
        ([TEAM, "fraud"], "names"),
    ]:
        with pytest.raises(Forbidden, match=message):
            await call(*arguments)
    del keys["caller"]
    with pytest.raises(Unauthorized):
        await call(CALLER)
    keys = parsed({"team": KEYS["team"] | {"from_env": "NOT_ON_THIS_NODE"}})
    with pytest.raises(Unauthorized):
        await call("")
