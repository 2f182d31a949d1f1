"""Each model has its own /tmp and container's folders, and its text stays as it was written."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.configs import LoadError
from rehost.sources.workspace.fixed_paths import REPLACE_TMP_VARIABLE, FixedPaths
from support import REPOSITORY, cortex, write

FOLDERS = {"/opt/ml/model": Path("/own/m"), "/tmp": Path("/own/t")}
EVALUATES = """
import ctypes, os, shutil, socket, subprocess, tempfile
def model_fn(folder):
    {at_load}
    return folder
def transform_fn(model_dir, body, c, a): return [eval(body)]
"""
COPIES = "os.path.exists({0}) or shutil.copy('/opt/ml/model/weights', {0})"
mounting = pytest.mark.skipif(
    subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode != 0,
    reason="This machine allows no user namespaces.",
)


@pytest.fixture
def in_tmp():
    """A folder that an operator made in the machine's /tmp."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def model(tmp_path_factory):
    def model(start, at_load="", weights="", **args):
        files = {"inference.py": EVALUATES.format(at_load=at_load), "weights": weights}
        started = start(write(tmp_path_factory.mktemp("m"), files), **args)
        return lambda expression: started(expression).json[0]

    return model


@mounting
@pytest.mark.parametrize("path", ["'{}.bin'", "'{}/w'", "os.environ['P']", "'/t' + '{}/w'[2:]"])
def test_two_models_copy_their_weights_to_one_path(model, spawn, in_tmp, path):
    path, env = path.format(in_tmp), {"P": f"{in_tmp}/w"}
    models = {word: model(spawn, COPIES.format(path), word, env=env) for word in ("a", "b")}
    assert [value(f"open({path}).read()") for value in models.values()] == ["a", "b"]
    assert list(in_tmp.iterdir()) == [] and not os.path.exists(f"{in_tmp}.bin")


@mounting
def test_native_code_and_programs_see_the_same_files(model, spawn, in_tmp):
    value = model(spawn, "open(tempfile.gettempdir() + '/mine', 'w').write('x')", "y")
    assert value("subprocess.getoutput('cat /tmp/mine /opt/ml/model/weights')") == "xy"
    assert value("ctypes.CDLL(None).access(b'/tmp/mine', 0)") == 0
    assert value("model_dir") == "/opt/ml/model"
    assert set(value("os.listdir('/opt')")) == {"ml", *os.listdir("/opt")}
    assert not os.path.exists("/opt/ml/model/weights")


@mounting
def test_text_is_not_rewritten(model, spawn):
    texts = ["/tmp/key.csv", "/tmp", "/opt/ml/model/key", "Saved in /tmp/a"]
    value = model(spawn, f"global texts; texts = {texts}", env={"KEY": "/tmp/key.csv"})
    assert value("[*texts, os.environ['KEY']]") == [*texts, "/tmp/key.csv"]


@mounting
def test_what_an_operator_put_in_tmp_is_there_and_stays_as_it_was(model, spawn, in_tmp):
    write(in_tmp, {"changed": "old", "removed": "old"})
    with socket.socket(socket.AF_UNIX) as database:
        database.bind(f"{in_tmp}/socket")
        database.listen()
        value = model(spawn)
        assert value(f"socket.socket(socket.AF_UNIX).connect_ex('{in_tmp}/socket')") == 0
    command = f"cd {in_tmp}; echo new >> changed; cat changed removed; rm removed"
    assert value(f"subprocess.getoutput('{command}')") == "oldnew\nold"
    assert [(in_tmp / name).read_text() for name in ("changed", "removed")] == ["old", "old"]


@mounting
def test_the_cache_may_lie_in_tmp(model, spawn, in_tmp, monkeypatch):
    monkeypatch.setenv("REHOST_CACHE", f"{in_tmp}/a,cache")
    value = model(spawn, COPIES.format(f"'{in_tmp}/w'"), "mine")
    assert value(f"open('{in_tmp}/w').read()") == "mine"
    assert os.listdir(in_tmp) == ["a,cache"]


@mounting
def test_a_cortex_model_finds_nothing_where_it_downloads(spawn, tmp_path, in_tmp):
    code = f"""
        import os
        class PythonPredictor:
            def __init__(self, config): pass
            def predict(self, payload): return [os.path.exists("{in_tmp}"), os.listdir("/mnt/project")]
    """
    found, files = spawn(cortex.project(tmp_path, [cortex.predictor()], {"p.py": code}))({}).json
    assert not found and "p.py" in files and in_tmp.exists()


def in_workers_under(policy, source, **args):
    """What a model answers in a new process, which `policy` has restricted."""
    program = (
        "from support.workers import spawned\n"
        f"with spawned({str(source)!r}, **{args}) as model: print(model('open(\"/tmp/w\").read()').text)"
    )
    command = ["unshare", "--map-root-user", "sh", "-c", f'{policy} "$@"', "-", sys.executable]
    done = subprocess.run(
        [*command, "-c", program], cwd=REPOSITORY / "tests", capture_output=True, text=True
    )
    return done.stdout + done.stderr


@mounting
@pytest.mark.skipif(not shutil.which("setpriv"), reason="It needs util-linux.")
@pytest.mark.parametrize("allowed", [True, False])
def test_a_user_without_privileges_needs_user_namespaces(tmp_path, allowed):
    code = EVALUATES.format(at_load="open('/tmp/w', 'w').write('mine')")
    limit = "" if allowed else "echo 0 > /proc/sys/user/max_user_namespaces;"
    found = in_workers_under(
        f"{limit} setpriv --bounding-set=-sys_admin", write(tmp_path, {"inference.py": code})
    )
    assert ('"mine"' if allowed else "does not allow user namespaces") in found
    assert not os.path.exists("/tmp/w")


@mounting
@pytest.mark.skipif(os.geteuid(), reason="Only root can become another user.")
def test_an_ordinary_user_writes_privately_in_a_folder_of_roots(in_tmp):
    program = f"""
import ctypes, os, pathlib, tempfile
from rehost.sources.workspace import mounts
os.setgid(65534), os.setuid(65534)
ctypes.CDLL(None).prctl(4, 1)  # As after an exec, its files in /proc are its own again.
own = pathlib.Path(tempfile.mkdtemp(dir="{in_tmp}/cache"))
assert mounts.enter(own, {{}}, own.parent, ()) is None
open("{in_tmp}/deep/w", "w")
"""
    write(in_tmp, {"deep/put": "", "cache/put": ""})
    for folder in (in_tmp, in_tmp / "deep", in_tmp / "cache"):
        folder.chmod(0o777)
    subprocess.run([sys.executable, "-c", program], check=True)
    assert os.listdir(in_tmp / "deep") == ["put"]


# The rest is for nodes that cannot mount. A model that is loaded in the test's process is on one.


@pytest.mark.parametrize(
    ("at_load", "env", "named"),
    [("'/tmp/key.csv'", {}, "inference.py names /tmp/key.csv"), ("", {"P": "/tmp"}, "`env.P`")],
)
def test_without_mounts_text_that_names_tmp_is_refused(model, load, at_load, env, named):
    with pytest.raises(LoadError, match=f"{named}.*{REPLACE_TMP_VARIABLE}=1"):
        model(load, at_load, env=env)


def test_without_mounts_other_models_need_no_setting(model, load):
    value = model(load, "global path; path = '/opt/ml/model'  # /tmp", env={"TMPDIR": "/tmp"})
    assert value("path == model_dir and tempfile.gettempdir() == os.path.dirname(path) + '/tmp'")


@pytest.mark.parametrize("path", ["'{}/deep/w'", "os.environ['P']"])
def test_without_mounts_the_user_may_have_tmp_replaced(model, load, in_tmp, path):
    write(in_tmp, {"deep/other": "", "put/file": "there"})
    path, env = path.format(in_tmp), {"P": f"{in_tmp}/deep/w", REPLACE_TMP_VARIABLE: "1"}
    at_load = f"global w, put; w, put = {path}, '{in_tmp}/put'; {COPIES.format('w')}"
    for word in ("a", "b"):
        value = model(load, at_load, word, env=env)
        assert value("[open(w).read(), open(put + '/file').read()]") == [word, "there"]
    assert not (in_tmp / "deep/w").exists()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("join('/tmp', name), f'/opt/ml/model/{name}'", "join('/own/t', name), f'/own/m/{name}'"),
        ("os.system('cp /opt/ml/model/a /tmp/b')", "os.system('cp /own/m/a /own/t/b')"),
        ("f\"{get('DIR', '/opt/ml/model')}/w\"", "f\"{get('DIR', '/own/m')}/w\""),
        ("'file:///opt/ml/model'  # It's", "'file:///own/m'  # It's"),
        ("é = '#é'\r\nb = r'''/tmp/a\r\n'''", "é = '#é'\r\nb = r'''/own/t/a\r\n'''"),
        ("tmp = sum(p); p[0]/tmp; '\\''; 1 /tmp  # '/tmp'", None),
        ("f's3://{bucket}/tmp/a', 's3://tmp/a', '%s/tmp', '~/tmp', f'{p[0]/tmp}'", None),
        ("'/opt/ml/models', '/tmp.txt', '/var/tmp/a'", None),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_only_strings_change(code, expected, encoding, monkeypatch):
    monkeypatch.setenv(REPLACE_TMP_VARIABLE, "1")
    found = FixedPaths(FOLDERS).in_source(code.encode(encoding))
    assert found == (expected or code).encode(encoding)


@given(
    st.lists(st.lists(st.sampled_from(["/opt/ml/model", "/a", " ", "#", "'", '"'])).map("".join))
)
def test_a_literal_changes_as_its_text_would(texts):
    paths = FixedPaths(FOLDERS)
    assert eval(paths.in_source(repr(texts).encode())) == list(map(paths.in_text, texts))
