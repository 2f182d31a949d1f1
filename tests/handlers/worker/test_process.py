"""A worker is like the container's process."""

import importlib.util
import logging
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import OFFLINE_PIP, REPOSITORY, eventually, is_alive, neo, write
from support.wheels import wheel


@pytest.fixture
def evaluating(spawn, tmp_path_factory):
    """A model that answers with the value of the expression that it is sent."""

    def evaluating(at_import="", files=None, **args):
        code = f"import os, subprocess, sys, tempfile, threading\n{at_import}\n"
        code += "def model_fn(d): pass\ndef transform_fn(m, body, c, a): return [eval(body)]"
        model = spawn(
            write(tmp_path_factory.mktemp("m"), {"inference.py": code, **(files or {})}), **args
        )
        return lambda expression: model(expression).json[0]

    return evaluating


def test_the_script_has_the_main_thread_and_none_of_the_server(evaluating):
    value = evaluating(
        "import signal; signal.signal(signal.SIGALRM, print)\nloaded_on = threading.get_ident()"
    )
    assert value("loaded_on == threading.get_ident() == threading.main_thread().ident")
    assert value("sorted({'ray', 'pydantic', 'torch'} & set(sys.modules))") == []
    assert (value("sys.argv[1:]"), value("sys.stdin.read()")) == ([], "")


def test_neighbours_may_have_the_names_of_rehosts_modules(evaluating):
    names = ["logs.py", "protocol.py", "handlers/__init__.py", "configs/a.py"]
    value = evaluating("import logs, protocol, handlers, configs.a", dict.fromkeys(names, "N = 1"))
    assert value("logs.N + protocol.N + handlers.N + configs.a.N") == 4


def test_its_programs_see_its_packages_and_what_it_installs_stays_its_own(evaluating, tmp_path):
    for name, version in [("dial", "1.0"), ("six", "99.0")]:
        wheel(tmp_path, name, version, program=f"{name}-version")
    env = OFFLINE_PIP | {"PIP_FIND_LINKS": str(tmp_path)}
    installer = evaluating(
        "assert not os.system('pip install six==99.0')\nimport six", env=env, requirements=["dial"]
    )
    other = evaluating("import six", env=env, requirements=["dial"])
    for command in ("python -c \\'import dial; print(dial.VERSION)\\'", "dial-version"):
        assert other(f"subprocess.getoutput('{command}')") == "1.0"
    assert (installer("six.VERSION"), installer("subprocess.getoutput('six-version')")) == (
        "99.0",
        "99.0",
    )
    assert other("os.path.realpath(six.__file__)") == importlib.util.find_spec("six").origin
    assert other("hasattr(six, 'moves')")


def test_a_library_finds_its_data_below_the_prefix(spawn, tmp_path):
    assert float(spawn(neo.trees(tmp_path))("1,1,1", "text/csv").text) == 6


def test_all_its_output_reaches_the_log_without_secrets(evaluating, caplog, monkeypatch):
    monkeypatch.setenv("VAULT", "first-line-of-key\nsecond-line-of-key")
    caplog.set_level(logging.INFO)
    value = evaluating("import logging", env={"KEY": {"from_env": "VAULT"}})
    value("print('printed', os.environ['KEY'])")
    value("os.system('echo from a program $KEY >&2')")
    value("[os.write(2, piece) for piece in (b'native first-line', b'-of-key \\xff\\n')]")
    value("logging.error('logged %s', os.environ['KEY'])")
    value("print('x' * (2**20 + 60_000) + os.environ['KEY'] * 9000 + 'the end')")
    eventually(lambda: "the end" in caplog.text)
    for line in ("printed ***", "from a program *** ***", "native *** \ufffd"):
        assert ("rehost.worker", logging.INFO, line) in caplog.record_tuples
    assert ("rehost.worker", logging.ERROR, "logged ***") in caplog.record_tuples
    assert "of-key" not in caplog.text


def test_a_script_may_use_multiprocessing(evaluating):
    value = evaluating("import multiprocessing\ndef twice(n): return 2 * n")
    for method in ("fork", "spawn"):
        assert value(f"multiprocessing.get_context('{method}').Pool(2).map(twice, [1, 2])") == [
            2,
            4,
        ]


@pytest.mark.parametrize("children_first", [False, True], ids=["killed", "as-ray-kills"])
def test_it_ends_with_its_replica_and_leaves_no_files(tmp_path, children_first):
    code = """
        import subprocess, tempfile
        def model_fn(d): tempfile.mkdtemp(); subprocess.Popen(["sleep", "600"])
        def transform_fn(m, body, c, a): print("busy"); sum(range(10**12))
    """
    program = (
        "import logging, sys; logging.basicConfig(level='INFO', stream=sys.stdout)\n"
        "from support.workers import spawned\nwith spawned(sys.argv[1], workers=2) as model: model('1')"
    )
    command = [sys.executable, "-u", "-c", program, write(tmp_path / "m", {"inference.py": code})]
    env = os.environ | {"REHOST_CACHE": str(tmp_path / "cache")}
    with subprocess.Popen(
        command, cwd=REPOSITORY / "tests", env=env, stdout=subprocess.PIPE
    ) as replica:
        assert any(b"busy" in line for line in replica.stdout)
        family = psutil.Process(replica.pid).children(recursive=True)
        assert [each.name() for each in family].count("sleep") == 2
        for child in psutil.Process(replica.pid).children() if children_first else ():
            child.kill()
        replica.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, family)), 20)
    assert list((tmp_path / "cache/work").iterdir()) == []
