import json

import psutil
import pytest
from rehost.configs import LoadError
from rehost.handlers.worker.placement import Placement
from support import REPOSITORY, cortex, driver, eventually, is_alive, tar, write
from support.local import planned, request
from support.workers import spawned

PROGRAM = REPOSITORY / "tests/support/program"


def test_a_serve_script_as_windows_packed_it_gets_its_port_paths_and_gpu(
    spawn, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    script = (PROGRAM / "serve").read_bytes().replace(b"\n", b"\r\n")
    source = tar(tmp_path / "model.tar.gz", {"serve": script, "weights": ""})
    command = [
        "serve",
        "--port=${SAGEMAKER_BIND_TO_PORT}",
        "/opt/ml/model/weights",
        "$HOME; x",
        "5",
    ]
    env = driver.build(tmp_path / "driver")
    models = [spawn(source, Placement("test", 2, gpu), command=command, env=env) for gpu in (1, 0)]
    one, other = (model({}).json for model in models)
    assert (one["gpus"], other["gpus"], sorted(one["files"])) == ("3", "", ["serve", "weights"])
    assert one["arguments"][0] != other["arguments"][0]
    assert one["arguments"][1].endswith("/model/weights")
    assert one["arguments"][2:] == ["$HOME; x", "5"]


def test_requests_run_at_once_and_stream_and_a_slow_one_ends_nothing(spawn):
    model = spawn(PROGRAM, command=["python", "serve"], timeout_s=3)
    pid = model({}).json["pid"]
    assert [
        a.status
        for a in model.together([request({"meet": 1, "status": s}) for s in (200, 404, 500)])
    ] == [200, 404, 500]
    whole, cut = model({"stream": True}), model({"stream": False})
    assert (whole.text, whole.broken, "no whole answer" in cut.broken) == ("ab", None, True)
    assert model({"sleep": 30}).status == 504
    assert model({}).json["pid"] == pid


@pytest.mark.parametrize(
    ("order", "cause"), [({"exit": 3}, "status 3"), ({"health": 500}, "/ping with 500")]
)
def test_a_program_that_exits_or_is_unhealthy_is_started_again(spawn, order, cause):
    model = spawn(PROGRAM, command=["./serve"])
    old = psutil.Process(model({}).json["pid"])
    assert model(order).status == (502 if "exit" in order else 200)
    described = model.until(workerRestarts=1)
    assert cause in described["lastError"]
    assert (model({}).json["pid"] != old.pid, is_alive(old)) == (True, False)


def test_a_stop_gives_the_program_and_its_children_time_to_finish(tmp_path):
    command, env = ["sh", "-c", "python serve; true"], {"STOPPED": str(tmp_path / "stopped")}
    with spawned(PROGRAM, command=command, env=env) as model:
        program = psutil.Process(model({}).json["pid"])
    assert (tmp_path / "stopped").exists()
    eventually(lambda: not is_alive(program))


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ({"command": ["sh", "-c", "echo no weights; exit 4"]}, "status 4.*no weights"),
        ({"command": ["absent-server"]}, "absent-server cannot be started"),
        ({"command": ["./other"]}, "not among the model's files"),
        (
            {"command": ["./serve"], "env": {"PORT": "8080"}},
            "listens on 8080.*SAGEMAKER_BIND_TO_PORT",
        ),
        ({"command": ["sleep", "600"], "load_timeout_s": 1}, "load_timeout_s"),
        ({"command": "python serve"}, "use a list"),
        ({"command": ["./serve"], "app": "a:b"}, "not both"),
    ],
)
def test_a_program_that_cannot_serve_says_why(spawn, args, reason):
    with pytest.raises(LoadError, match=reason):
        spawn(PROGRAM, **args)


def test_an_archive_cannot_set_a_command(tmp_path):
    manifest = {"model": {"handler": "h.py", "configFile": "c.yaml"}}
    files = {
        "MAR-INF/MANIFEST.json": json.dumps(manifest),
        "c.yaml": "command: [id]",
        "h.py": "def handle(d, c): pass",
    }
    assert planned(write(tmp_path / "mar", files)).args.command is None
    apis = [cortex.predictor(env={"command": "id"}, config={"command": ["id"]})]
    project = cortex.project(tmp_path / "cortex", apis, {"p.py": "class PythonPredictor: pass"})
    assert planned(project).args.command is None
