"""Asynchronous requests under faults of storage, changes of config and kills."""

import json
import os
import random
import re
import time
import uuid
from contextlib import suppress

import pytest
from rehost.configs import ConfigError, IngressArgs
from rehost.deployments.ingress.endpoints import backlog, backlogs
from rehost.handlers.errors import BadRequest, Forbidden, Unavailable
from rehost.sources import places
from support import eventually


@pytest.fixture
def root(s3):
    """A bucket of the test's own."""
    name = f"b{uuid.uuid4().hex}"
    s3.create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture
def outcomes(s3):
    """The answer and the failure at a receipt's addresses, read past the proxy."""

    def read(address):
        if not address.startswith("s3://"):
            place, key = places.of_file(address)
            return place.read(key) if place.find(key) else None
        bucket, _, key = address.removeprefix("s3://").partition("/")
        with suppress(s3.exceptions.NoSuchKey):
            return s3.get_object(Bucket=bucket, Key=key)["Body"].read()

    return lambda receipt: (read(receipt.output), read(receipt.failure))


@pytest.fixture
def ended(outcomes):
    def ended(receipt):
        eventually(lambda: outcomes(receipt) != (None, None), 20)
        return outcomes(receipt)

    return ended


def endpoint(output, failure=None, **more):
    return {"e": {"model": "m", "async": {"output": str(output), "failure": failure, **more}}}


def pending(s3, root):
    listed = s3.list_objects_v2(Bucket=root[5:]).get("Contents", [])
    return [each["Key"] for each in listed if re.search("/e/.{36}$", each["Key"]) and each["Size"]]


def test_callers_name_only_what_inputs_allows(ingress, root, s3, ended, tmp_path):
    s3.put_object(Bucket=root[5:], Key="in/a", Body=b"1")
    ingress.start(endpoint(f"{root}/out"))
    assert ended(ingress.accept(input=f"{root}/in/a")) == (b"1", None)
    for address in [
        "s3://models/a",
        f"{root}-other/a",
        f"{root}/../models/a",
        f"{root}/out/.pending/e/x",
    ]:
        with pytest.raises(Forbidden, match=r"async\.inputs"):
            ingress.accept(input=address)
    ingress.start(endpoint(f"{root}/out", inputs=[f"{root}/in"]))
    assert ended(ingress.accept(input=f"{root}/in/a")) == (b"1", None)
    for key in ["inner/a", "out/a.out", "in/../out/a.out", "in/..\\out"]:
        with pytest.raises(Forbidden):
            ingress.accept(input=f"{root}/{key}")
    ingress.start(endpoint(tmp_path / "out"))
    with pytest.raises(Forbidden, match=r"\(none\)"):
        ingress.accept(input=f"{root}/in/a")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (endpoint("s3://b", inputs=["/data"]), "s3:// prefix"),
        (endpoint("s3://b", inputs=["s3://b/*"]), "s3:// prefix"),
        (endpoint("s3://b", "failed", kms_key="k"), "cannot encrypt the folder"),
        ({"e": {"model": "m", "capture": {"destination": "c", "kms_key": "k"}}}, "cannot encrypt"),
    ],
)
def test_settings_that_cannot_be_honoured(given, message):
    with pytest.raises(ConfigError, match=message):
        IngressArgs.parse({"endpoints": given})


@pytest.mark.parametrize(
    ("of_object", "of_call", "expected"),
    [("text/csv", None, "text/csv"), ("text/csv", "text/plain", "text/plain"), (None, None, None)],
)
def test_the_objects_type_stands_in_for_the_calls(
    ingress, root, s3, ended, of_object, of_call, expected
):
    s3.put_object(
        Bucket=root[5:], Key="a", Body=b"1", **({"ContentType": of_object} if of_object else {})
    )
    ingress.start(endpoint(root))
    ended(ingress.accept(input=f"{root}/a", headers=of_call and {"content-type": of_call}))
    assert ingress.model.content_type == expected


@pytest.mark.parametrize("method", ["PUT", "GET", "LIST"])
@pytest.mark.parametrize("place", ["out", "failed"])
def test_a_missing_right_is_named_at_the_start(ingress, storage, root, ended, method, place):
    fault = storage.deny(method, f"/{place}/")
    ingress.start(endpoint(f"{root}/out", f"{root}/failed"))
    with pytest.raises(Unavailable, match=f"write, read and list.*/{place}/.*AccessDenied"):
        ingress.accept(b"1")
    assert "AccessDenied" in ingress.describe()["lastError"]
    fault.lift()
    eventually(lambda: "AccessDenied" not in ingress.describe()["lastError"], 20)
    assert ended(ingress.accept(b"1")) == (b"1", None)


def test_awss_policy_without_the_right_to_delete(ingress, storage, root, s3, ended):
    storage.deny("DELETE")
    ingress.start(endpoint(root, max_backlog=3))
    for body in (b"1", b"2", b"3", b"4"):
        assert ended(ingress.accept(body, filename="same" + body.decode())) == (body, None)
    eventually(lambda: not pending(s3, root), 20)
    ingress.start(endpoint(root))
    assert ended(ingress.accept(b"5")) == (b"5", None)
    assert ingress.model.seen == [b"1", b"2", b"3", b"4", b"5"]


@pytest.mark.parametrize("kind", ["deny", "reset"])
def test_a_failure_that_cannot_be_stored_holds_up_nobody(ingress, storage, root, ended, kind):
    fault = getattr(storage, kind)("PUT", r"-error\.out")
    ingress.start(endpoint(f"{root}/out", f"{root}/failed", max_backlog=2))
    stuck = []
    for _ in range(3):
        stuck.append(ingress.accept(b"fail"))
        eventually(
            lambda: (
                sum(
                    stuck[-1].failure[5:] == call.path and call.method == "PUT"
                    for call in storage.calls
                )
                > 1
            ),
            20,
        )
    assert ended(ingress.accept(b"1")) == (b"1", None)
    ingress.start(endpoint(f"{root}/out", f"{root}/failed"))
    eventually(lambda: "cannot be stored" in ingress.last_error, 20)
    assert ended(ingress.accept(b"2")) == (b"2", None)
    fault.lift()
    assert list(map(ended, stuck)) == [(None, b"fail")] * 3


def test_an_answer_that_is_refused_fails_alone(ingress, storage, root, ended):
    storage.deny("PUT", "/out/theirs/")
    ingress.start(endpoint(f"{root}/out", f"{root}/failed"))
    refused, other = ingress.accept(b"1", folder="theirs"), ingress.accept(b"2")
    answer, failure = ended(refused)
    assert (answer, ended(other)) == (None, (b"2", None))
    assert "cannot be stored" in json.loads(failure)["message"]


def test_names_that_clash_in_a_folder(ingress, tmp_path, ended):
    ingress.start(endpoint(tmp_path / "out"))
    assert ended(ingress.accept(b"1", filename="a")) == (b"1", None)
    for more, message in [({"folder": "a"}, "is a file"), ({"filename": "x" * 250}, "255 bytes")]:
        with pytest.raises(BadRequest, match=message):
            ingress.accept(b"2", **more)
    ingress.model.is_open = False
    first, second = ingress.accept(b"3", filename="b"), ingress.accept(b"4", folder="b")
    ingress.model.is_open = True
    assert (b"cannot be stored" in ended(first)[1], ended(second)) == (True, (b"4", None))
    ingress.kill()
    written = [tmp_path / "out", *(tmp_path / "out").rglob("*")]
    assert {each.stat().st_mode & 0o077 for each in written} == {0}


def test_all_that_is_written_has_the_kms_key(ingress, storage, root, ended):
    storage.deny("DELETE")
    ingress.start(endpoint(f"{root}/out", f"{root}/failed", kms_key="alias/ours"))
    for body in (b"1", b"fail"):
        ended(ingress.accept(body))
    header = "x-amz-server-side-encryption"
    assert {
        (call.headers.get(header), call.headers.get(f"{header}-aws-kms-key-id"))
        for call in storage.calls
        if call.method == "PUT"
    } == {("aws:kms", "alias/ours")}


@pytest.mark.parametrize("lost", ["the cluster", "the disk"])
@pytest.mark.parametrize("new", ["output", "failure", "no async"])
def test_a_changed_config_strands_nothing(ingress, root, ended, monkeypatch, tmp_path, lost, new):
    ingress.model.is_open = False
    ingress.start(endpoint(f"{root}/a", f"{root}/a-failed"))
    receipts = [ingress.accept(b"1"), ingress.accept(b"fail")]
    ingress.kill()
    if lost == "the cluster":
        ingress.memory.clear()
    else:
        monkeypatch.setenv("REHOST_CACHE", str(tmp_path / "another-node"))
    ingress.model.is_open = True
    changed = {
        "output": endpoint(f"{root}/b"),
        "failure": endpoint(f"{root}/a", f"{root}/b-failed"),
        "no async": {"e": {"model": "m"}},
    }
    ingress.start(changed[new])
    assert list(map(ended, receipts)) == [(b"1", None), (None, b"fail")]


def test_requests_of_a_name_that_has_gone_wait_for_it(ingress, root, ended, outcomes, monkeypatch):
    """A model of that name exists, since `Echo` answers to every name."""
    sweeps, adopt = [], backlog.AsyncBacklog._adopt_orphans

    async def sweep(self):
        await adopt(self)
        sweeps.append(self.size)

    ingress.model.is_open = False
    ingress.start(endpoint(f"{root}/a"))
    receipt = ingress.accept(b"1")
    ingress.kill()
    ingress.model.is_open = True
    with monkeypatch.context() as gone:
        gone.setattr(backlog.AsyncBacklog, "_adopt_orphans", sweep)
        ingress.start({})
        eventually(lambda: len(sweeps) > 3, 20)
        assert (outcomes(receipt), any(sweeps)) == ((None, None), False)
        ingress.kill()
    ingress.start(endpoint(f"{root}/a"))
    assert ended(receipt) == (b"1", None)


def test_a_final_slash_makes_no_second_backlog(ingress, root, ended):
    ingress.start(endpoint(f"{root}/a"))
    assert ended(ingress.accept(b"0")) == (b"0", None)
    ingress.start(endpoint(f"{root}/a/"))
    assert ended(ingress.accept(b"1")) == (b"1", None)
    assert len(ingress.router._backlogs.of("e")) == 1


def test_another_servers_output_is_left_alone_and_an_empty_one_is_forgotten(
    ingress, root, ended, monkeypatch
):
    ingress.model.is_open = False
    ingress.start(endpoint(f"{root}/a"))
    receipt = ingress.accept(b"1")
    ingress.kill()
    ingress.memory.clear()
    ingress.port, ingress.model.is_open = 9000, True
    ingress.start(endpoint(f"{root}/b"))
    ended(ingress.accept(b"2"))
    assert (ingress.model.seen, f"{root}/a" in str(ingress.memory)) == ([b"2"], False)
    ingress.kill()
    ingress.memory.clear()
    ingress.port = 8000
    monkeypatch.setattr(backlogs, "_FORGET_AFTER_S", 0.5)
    ingress.start(endpoint(f"{root}/c"))
    assert ended(receipt) == (b"1", None)
    eventually(lambda: f"{root}/a" not in str(ingress.memory), 20)


def test_a_record_of_version_1_is_answered(ingress, root, s3):
    """As the release at 66e056b wrote them. It took an input from any bucket."""
    s3.put_object(Bucket="models", Key="version-1/in", Body=b"from S3")
    record = (
        '{"version": 1, "headers": {"content-type": "text/csv"}, "input": %s, "folder": "team", '
        '"filename": null, "ttl_s": 21600, "timeout_s": null, "id": "%s", "accepted_at": %f, '
        '"owner": "gone"}\n%s'
    )
    expected = {}
    for source, body, key, result in [
        ("null", "inline", "out/team/{}.out", b"inline"),
        ('"s3://models/version-1/in"', "", "out/team/{}.out", b"from S3"),
        ("null", "fail", "failed/team/{}-error.out", b"fail"),
    ]:
        name = uuid.uuid4()
        content = record % (source, name, time.time(), body)
        s3.put_object(Bucket=root[5:], Key=f"out/.pending/e/{name}", Body=content)
        expected[key.format(name)] = result
    ingress.start(endpoint(f"{root}/out", f"{root}/failed"))
    eventually(lambda: not pending(s3, root), 20)
    assert {key: places.at(root).read(key) for key in expected} == expected


@pytest.mark.parametrize("filename", [None, "named"])
@pytest.mark.parametrize("fails_first", [False, True])
@pytest.mark.parametrize(
    "step", ["GET .pending/e/[0-9a-f]", "PUT /(out|failed)/[^.]", "DELETE /e/[0-9a-f]"]
)
def test_a_kill_at_each_step_leaves_one_outcome(
    ingress, storage, root, s3, outcomes, step, fails_first, filename
):
    """The model changes its mind after the kill, so a second run would show."""
    config = endpoint(f"{root}/out", f"{root}/failed")
    ingress.model.is_broken = fails_first
    fault = storage.reset(*step.split()) if "DELETE" in step else storage.stall(*step.split())
    ingress.start(config)
    receipt = ingress.accept(b"1", filename=filename)
    eventually(lambda: fault.hits, 20)
    ingress.kill(fault.lift)
    storage.heal()
    ingress.model.is_broken = not fails_first
    ingress.start(config)
    eventually(lambda: not pending(s3, root), 20)
    has_failed = fails_first != step.startswith("GET")
    assert outcomes(receipt) == ((None, b"1") if has_failed else (b"1", None))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 4))))
def test_every_accepted_request_has_exactly_one_outcome(ingress, storage, root, s3, outcomes, seed):
    chance, accepted = random.Random(seed), {}

    def start():
        ingress.kill(storage.heal if chance.random() < 0.5 else lambda: None)
        # A request that runs twice may end differently the second time.
        ingress.model.is_broken = chance.random() < 0.3
        output, failure = (f"{root}/{name}{chance.randrange(2)}" for name in ("out", "failed"))
        ingress.start(endpoint(output, failure, max_concurrency=2))

    def spoil():
        methods = chance.choice(["PUT", "PUT", "GET", "HEAD", "DELETE", "LIST", ""])
        pattern = chance.choice(["", r"\.pending/", r"/out./[^.]", r"/failed./[^.]", "/in/"])
        kind, more = chance.choice(
            [
                ("reset", {}),
                ("reset", {"after": 0}),
                ("deny", {}),
                ("fail", {}),
                ("stall", {"seconds": 0.05}),
            ]
        )
        getattr(storage, kind)(methods, pattern, times=chance.choice([1, 2, 5, 20]), **more)

    def hand_in():
        body = f"{chance.choice(['fail', 'pass', 'pass'])} {chance.random()}".encode()
        more = {"filename": chance.choice([None, f"name-{chance.random()}"]), "body": body}
        if chance.random() < 0.3:
            s3.put_object(Bucket=root[5:], Key=f"in/{body.hex()}", Body=body)
            more |= {"input": f"{root}/in/{body.hex()}", "body": b""}
        with suppress(Unavailable):
            accepted[ingress.accept(**more)] = body

    start()
    hand_in()
    for step in chance.choices([hand_in, spoil, start, storage.heal], [10, 6, 3, 1], k=40):
        step()
    storage.heal()
    eventually(lambda: not pending(s3, root), 30, lambda: pending(s3, root))
    assert accepted
    for receipt, body in accepted.items():
        answer, failure = outcomes(receipt)
        assert (answer, failure is None) in [(body, True), (None, False)]
        assert answer is None or body.startswith(b"pass")
