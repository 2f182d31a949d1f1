"""Large JSON is read rightly, and without holding up the ingress's loop."""

import asyncio
import json
import time
import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rehost.deployments.protocols import json_bodies
from rehost.deployments.protocols.openai import OpenAiApi
from rehost.handlers import Request
from rehost.handlers.errors import BadRequest, ModelNotFound, TooLarge
from support.ingress_alone import Upload

PADDING = " " * json_bodies.SMALL
TEXTS = st.lists(st.sampled_from(["model", ',"model":"x"', *'"\\{}[],: \né😀']), max_size=5).map(
    "".join
)
KEYS = st.just("model") | TEXTS
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


def find(body, content_type=None):
    return asyncio.run(json_bodies.find_model(body, content_type))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(KEYS, TEXTS | VALUES), max_size=4), st.integers(1, 40), st.booleans())
def test_the_model_is_the_one_that_a_parser_finds_wherever_the_slices_end(members, size, escaped):
    written = [[json.dumps(part, ensure_ascii=escaped) for part in pair] for pair in members]
    body = "{ " + " ,\n".join(map(" :\t".join, written)) + "}"
    expected = json.loads(body).get("model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_bodies, "SMALL", 0)
        patch.setattr(json_bodies, "_SLICE", size)
        assert find(body.encode()) == (expected if isinstance(expected, str) else None)


@pytest.mark.parametrize("padding", ["", PADDING * 5], ids=["small", "large"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (r'{"m\u006Fde\u006c":_"a\/b c"}', "a/b c"),
        ('\ufeff{"model"_:"a"}', "a"),
        ('{"model":"a",_"model":["b"]}', None),
        ('{"Model":"a",_"input":{"model":"b"}}', None),
        ('[{"model":"a"},_"model"]', None),
    ],
)
def test_odd_objects(body, expected, padding):
    assert find(body.replace("_", padding).encode()) == expected


def test_a_large_body_is_read_in_its_charset():
    body = ('{"model": "é"}' + PADDING).encode("utf-16")
    assert find(body, "application/json; charset=utf-16") == "é"
    for content_type in (None, "application/json; charset=zlib"):
        with pytest.raises(BadRequest, match="Send UTF-8"):
            find(body, content_type)


async def longest_stall(work):
    """The work's task, and the most processor time that the loop spent on one of its turns."""
    task, longest = asyncio.ensure_future(work), 0
    while not task.done():
        began = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - began)
    return task, longest


def test_24_mb_for_an_unknown_model_stall_nobody_and_take_no_memory():
    async def named(name):
        raise ModelNotFound(name)

    async def fresh(_=1):
        return {}

    dispatcher = SimpleNamespace(endpoints={}, invoke=None, max_body_mb=lambda: 100)
    router = SimpleNamespace(dispatcher=dispatcher, endpoints={})
    api = OpenAiApi(router, SimpleNamespace(states={}, fresh=fresh, named=named))
    body = b'{"input": [' + b"[]," * 8_000_000 + b'[]], "model": "unknown"}'
    request = Request(method="POST", path="/v1/embeddings")
    tracemalloc.start()
    try:
        task, stall_s = asyncio.run(longest_stall(Upload(body).send_to(api.routes, request)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (task.exception().status, "'unknown'" in task.exception().message) == (404, True)
    assert stall_s < 0.2
    assert peak < 4 << 20


@pytest.mark.parametrize("padding", ["", PADDING], ids=["small", "large"])
def test_a_result_is_checked_and_passed_on_as_it_is(padding):
    result = f'\ufeff{{"a": [1.10, "é"]{padding}}}'.encode()
    assert asyncio.run(json_bodies.is_json(result))
    assert not asyncio.run(json_bodies.is_json(result + b', "id": 2'))
    joined = json_bodies.with_member({"id": "1"}, "result", result)
    assert json.loads(joined) == {"id": "1", "result": {"a": [1.1, "é"]}}


def test_settings_are_small():
    assert json_bodies.read_settings(b'{"url": "a"}') == {"url": "a"}
    with pytest.raises(TooLarge, match="16 KB"):
        json_bodies.read_settings(b"{}" + PADDING.encode())
