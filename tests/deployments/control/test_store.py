import io
import json
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from rehost.deployments.control import store as store_module
from rehost.deployments.control.store import Locked, Store, StoreError
from rehost.sources import places
from support import eventually
from support.faulty_s3 import FaultyS3

SECRET = {"secrets": {"TOKEN": "open sesame"}}
on_s3 = pytest.mark.parametrize("address", ["s3"], indirect=True)
in_folder = pytest.mark.parametrize("address", ["folder"], indirect=True)


@pytest.fixture(params=["folder", "s3"])
def address(request, tmp_path, monkeypatch):
    monkeypatch.delenv("REHOST_STATE_KEY", raising=False)
    if request.param == "folder":
        return str(tmp_path / ".rehost")
    request.getfixturevalue("s3")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    # No lease runs out on a slow machine, unless a test shortens this.
    monkeypatch.setattr(store_module, "EXPIRY_S", 600)
    return f"s3://models/store/{os.urandom(6).hex()}"


@pytest.fixture
def store(address):
    held = Store(address)
    held.acquire()
    yield held
    held.release()


def put(address, file, content):
    places.at(address).write(file, io.BytesIO(content))


def raw(address, file):
    return places.at(address).read(file)


def fails(call):
    try:
        call()
    except StoreError:
        return True
    return False


def test_a_store_that_does_not_exist_is_empty_and_reading_creates_nothing(address):
    assert Store(address).read() == ({}, {})
    assert not list(places.at(address).entries()) and not os.path.exists(address)


def test_documents_outlast_their_writer(address, store):
    store.write("models/a", {"serving": 1})
    store.write("models/a", {"serving": 2})
    store.write("endpoints/a", {})
    store.write("models/b", {})
    store.delete("models/b")
    put(address, "variables/of-rehost-serve.json", b"{}")
    store.delete("models/never written")
    store.release()
    assert Store(address).read() == ({"models/a": {"serving": 2}, "endpoints/a": {}}, {})
    assert json.loads(raw(address, "models/a.json")) == {"serving": 2, "version": 1}


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sets(st.text(), max_size=3))
@example({"", ".", "..", "../../x", "._a", "a/b", "a%2Fb", "a.json", "\0\n", "\ud800", "a b+c"})
@example({"模" * 500, "模" * 501})
def test_a_name_can_be_any_text(store, names):
    documents = {f"models/{name}": {"name": name} for name in names}
    for key, document in documents.items():
        store.write(key, document)
    assert store.read() == (documents, {})
    for key in documents:
        store.delete(key)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"{", "not JSON"),
        (b"\xff\xfe\xfd", "not JSON"),
        (b"[]", "not a JSON object"),
        (b"{}", 'does not have "version": 1'),
        (b'{"version": 2}', "has version 2"),
    ],
)
def test_an_unreadable_document_is_reported_and_never_replaced(address, store, content, why):
    store.write("models/bad", {})
    store.write("models/good", {})
    put(address, "models/bad.json", content)
    for change in (lambda: store.write("models/bad", {}), lambda: store.delete("models/bad")):
        with pytest.raises(StoreError, match=why):
            change()
        documents, unreadable = store.read()
        assert documents == {"models/good": {}} and why in unreadable["models/bad"]
    assert raw(address, "models/bad.json") == content


def test_only_the_holder_of_the_lock_writes(address, store):
    second = Store(address)
    with pytest.raises(Locked, match="Stop that server"):
        second.acquire()
    second.release()
    assert fails(second.check) and fails(lambda: second.write("models/a", {}))
    assert fails(lambda: second.delete("models/a"))
    store.acquire()
    store.release()
    second.acquire()
    second.write("models/a", {})
    assert fails(lambda: store.write("models/b", {}))
    second.release()


def test_a_killed_holder_loses_the_lock(address, monkeypatch):
    code = f"""if True:
        from rehost.deployments.control.store import Store
        store = Store({address!r})
        store.acquire()
        store.write("models/a", dict(serving=1))
        print(flush=True)
        input()
    """
    monkeypatch.setattr(store_module, "EXPIRY_S", 0.3)
    pipes, successor = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, Store(address)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(Locked):
            successor.acquire()
        first.kill()
    eventually(lambda: not fails(successor.acquire))
    assert successor.read() == ({"models/a": {"serving": 1}}, {})
    successor.release()


@in_folder
def test_a_folder_is_private_and_ignored_by_git(address, store, tmp_path):
    store.write("models/a", SECRET)
    assert store.can_keep_secrets and store.read()[0] == {"models/a": SECRET}
    assert {each.stat().st_mode & 0o777 for each in tmp_path.rglob("*")} == {0o700, 0o600}
    assert raw(address, ".gitignore") == b"*\n"


@in_folder
def test_a_deleted_folder_loses_the_lock_until_it_is_acquired_again(address, store):
    shutil.rmtree(address)
    with pytest.raises(StoreError, match="was removed"):
        store.write("models/a", {})
    assert not os.path.exists(address)
    store.acquire()
    store.write("models/a", {})


def test_an_address_that_cannot_be_a_store_is_named(tmp_path, s3):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="neither a folder nor"):
        Store("gs://bucket/state")
    for address in (str(tmp_path / "file"), "s3://no-such-bucket/state"):
        for call in (Store(address).read, Store(address).acquire):
            with pytest.raises(StoreError, match=f"{address}.*`state`") as raised:
                call()
            assert raised.type is StoreError


@on_s3
def test_what_another_writer_changed_is_kept_until_it_has_been_read(address, store):
    store.write("models/a", {"by": "us"})
    put(address, "models/a.json", b'{"version": 1, "by": "them"}')
    assert fails(lambda: store.delete("models/a"))
    with pytest.raises(StoreError, match="another writer"):
        store.write("models/a", {})
    assert store.read()[0] == {"models/a": {"by": "them"}}
    store.write("models/a", {})


@on_s3
@pytest.mark.parametrize("method", ["swap", "delete"])
def test_a_change_between_the_check_and_the_write_is_kept(address, store, monkeypatch, method):
    store.write("models/a", {})
    original = getattr(store._place, method)

    def overtaken(*values):
        put(address, "models/a.json", b"theirs")
        return original(*values)

    monkeypatch.setattr(store._place, method, overtaken)
    with pytest.raises(StoreError):
        store.write("models/a", {"n": 1}) if method == "swap" else store.delete("models/a")
    assert raw(address, "models/a.json") == b"theirs"


@on_s3
def test_a_write_whose_reply_was_lost_is_not_taken_for_another_writers(store):
    with FaultyS3() as storage:
        storage.reset("PUT", "a.json", after=0, times=1)
        assert fails(lambda: store.write("models/a", {"n": 1}))
        store.write("models/a", {"n": 2})
        storage.fail("GET", "a.json")
        assert fails(store.read)
    assert store.read()[0] == {"models/a": {"n": 2}}


@on_s3
def test_a_holder_that_was_cut_off_loses_its_lease(address, monkeypatch):
    monkeypatch.setattr("rehost.sources.places.lease.RENEW_S", 0.05)
    with FaultyS3() as storage:
        first = Store(address)
        first.acquire()
        stall = storage.stall("PUT", "lock$", times=1)
        eventually(lambda: stall.hits)
        monkeypatch.setattr(store_module, "EXPIRY_S", 0.3)
        second = Store(address)
        eventually(lambda: not fails(second.acquire))
        storage.heal()
        eventually(lambda: fails(first.check))
        with pytest.raises(Locked):
            monkeypatch.setattr(store_module, "EXPIRY_S", 600)
            first.acquire()
        second.release()


@on_s3
def test_secrets_are_encrypted_on_s3_and_need_their_key(address, store, monkeypatch):
    assert not store.can_keep_secrets
    store.write("models/plain", {"secrets": {}})
    with pytest.raises(StoreError, match="Set REHOST_STATE_KEY"):
        store.write("models/a", SECRET)
    monkeypatch.setenv("REHOST_STATE_KEY", "right")
    store.write("models/a", SECRET)
    assert store.can_keep_secrets and b"sesame" not in raw(address, "models/a.json")
    assert Store(address).read()[0]["models/a"] == SECRET
    for key, why in (("wrong", "does not decrypt"), ("", "is not set")):
        monkeypatch.setenv("REHOST_STATE_KEY", key)
        documents, unreadable = store.read()
        assert list(documents) == ["models/plain"]
        assert f"REHOST_STATE_KEY {why}" in unreadable["models/a"]
        assert fails(lambda: store.write("models/a", {}))


def test_a_script_cannot_see_the_key(spawn, tmp_path, monkeypatch):
    monkeypatch.setenv("REHOST_STATE_KEY", "sesame")
    (tmp_path / "inference.py").write_text(
        "import os\ndef model_fn(d): return 1\n"
        "def transform_fn(m, b, c, a): return os.environ.get('REHOST_STATE_KEY', 'unset')"
    )
    assert spawn(tmp_path)("1").text == "unset"
    with pytest.raises(Exception, match="cannot be read from REHOST_STATE_KEY"):
        spawn(tmp_path, env={"KEY": {"from_env": "REHOST_STATE_KEY"}})
