import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from ray.serve.schema import ServeDeploySchema
from rehost.cli.check import naming
from rehost.configs import ModelArgs
from support import REPOSITORY, cluster, cortex, rehost, releases, tar, write
from support.wheels import wheel

ECHO = "def model_fn(d): pass\ndef transform_fn(m, body, c, a): return body\n"


def checked(*arguments, cwd=None):
    result = rehost("check", "--json", *arguments, cwd=cwd)
    models = {each["name"]: each for each in json.loads(result.stdout)["models"]}
    assert result.returncode == (not all(each["ok"] for each in models.values()))
    return models


def test_a_model_that_is_checked_sees_no_teams_key(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "value-of-the-key")
    script = f"import os\nassert 'TEAM_KEY' not in os.environ\n{ECHO}"
    keys = {"team": {"from_env": "TEAM_KEY", "may": ["invoke"], "names": ["*"]}}
    model = cluster.model("m", write(tmp_path / "m", {"code/inference.py": script}))
    config = cluster.config(8000, [cluster.ingress(keys=keys), model])
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    assert checked(tmp_path / "serve.yaml", "--load")["m"]["ok"]


def test_help_imports_nothing_heavy():
    code = "import sys, rehost.cli.main; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert "click" in loaded
    assert not {"ray", "numpy", "pydantic", "rich"} & set(loaded)


def test_forty_archives_become_a_config_and_a_corrupt_one_is_left_out(tmp_path):
    for number in range(40):
        code = f"open({str(tmp_path / 'ran')!r}, 'w')\n{ECHO}"
        path = tar(tmp_path / f"all/job-{number}/output/model.tar.gz", {"code/inference.py": code})
    path.write_bytes(path.read_bytes()[:60])
    write(tmp_path / "all", {"notes/README.md": "", "._model.tar.gz": "", "inference.py": ECHO})
    result = rehost("check", "all", "--write", "serve.yaml", cwd=tmp_path)
    assert (result.returncode, "39 of 40 models passed" in result.stdout) == (1, True)
    assert "truncated" in result.stdout
    assert not (tmp_path / "ran").exists()
    config = yaml.safe_load((tmp_path / "serve.yaml").read_text())
    names = {each.name for each in ServeDeploySchema.model_validate(config).applications}
    assert names == {"ingress", *(f"job-{number}" for number in range(39))}
    shipped = yaml.safe_load((REPOSITORY / "serve_config.yaml").read_text())
    del shipped["http_options"]["host"]  # On a cluster, 127.0.0.1 would cut the nodes off.
    assert config | {"applications": []} == shipped | {"applications": []}

    (tmp_path / "serve.yaml").write_text("mine")
    refused = rehost("check", "all", "--write", "serve.yaml", cwd=tmp_path)
    assert (refused.returncode, (tmp_path / "serve.yaml").read_text()) == (2, "mine")
    rehost("check", "all", "--write", "serve.yaml", "--force", cwd=tmp_path)
    assert "job-0" in (tmp_path / "serve.yaml").read_text()


def test_what_each_model_needs(tmp_path, monkeypatch):
    files = {
        "absent/inference.py": f"import helper, sagemaker_inference\n{ECHO}",
        "absent/helper.py": "import bs4\ntry: import apex\nexcept ImportError: pass",
        "pinned/code/inference.py": f"import dial\n{ECHO}",
        "pinned/code/requirements.txt": "dial==1.0\nray==1.13",
        "paths/inference.py": f"A, B = '/opt/ml/model/w', '/mnt/efs/gone'\n{ECHO}",
        "gpu/inference.py": "import torch\ndef model_fn(d): return torch.nn.ReLU().cuda()",
        "either/inference.py": "import torch\ndef model_fn(d):\n if torch.cuda.is_available(): d.cuda()",
        "misnamed/serve.py": ECHO,
        "both/inference.py": f"{ECHO}def predict_fn(d, m): pass",
    }
    monkeypatch.setenv("UV_OFFLINE", "1")
    found = checked(write(tmp_path / "all", files), "--write", tmp_path / "serve.yaml")
    assert [name for name, each in found.items() if not each["ok"]] == [
        "absent",
        "both",
        "misnamed",
    ]
    assert found["absent"]["missing_packages"] == ["apex", "beautifulsoup4"]
    assert len(found["absent"]["problems"]) == 1
    assert found["pinned"]["unmet_pins"] == ["dial==1.0", "ray==1.13"]
    assert "Only --load can tell whether they can be had" in found["pinned"]["warnings"][0]
    assert found["paths"]["fixed_paths"] == ["/mnt/efs/gone", "/opt/ml/model/w"]
    assert ["/mnt/efs/gone" in warning for warning in found["paths"]["warnings"]] == [True]
    assert (found["gpu"]["gpus"], found["either"]["gpus"]) == (1, 0)
    assert (found["gpu"]["contract"], found["gpu"]["hooks"]) == ("pytorch", ["model_fn"])
    assert "SAGEMAKER_PROGRAM" in found["misnamed"]["problems"][0]
    assert "gpus: 1" in (tmp_path / "serve.yaml").read_text()


def test_auto_is_written_where_the_original_ran_a_worker_a_core(tmp_path):
    files = {
        "script/inference.py": ECHO,
        "gpu/inference.py": "import torch\ndef model_fn(d): return torch.nn.ReLU().cuda()",
        "endpoint/handler.py": "class EndpointHandler: pass",
        "mar/MAR-INF/MANIFEST.json": '{"model": {"handler": "h.py", "configFile": "c.yaml"}}',
        "mar/c.yaml": "minWorkers: 3",
        "mar/h.py": "def handle(data, context): pass",
    }
    cortex.project(
        tmp_path / "all/project", [cortex.predictor()], {"p.py": "class PythonPredictor: pass"}
    )
    found = checked(write(tmp_path / "all", files), "--write", tmp_path / "serve.yaml")
    assert {name: each["workers"] for name, each in found.items()} == {
        "script": "auto",
        "gpu": 1,
        "endpoint": 1,
        "mar": 3,
        "api": 1,
    }
    _, *written = yaml.safe_load((tmp_path / "serve.yaml").read_text())["applications"]
    assert {
        each["name"]: each["args"]["workers"] for each in written if "workers" in each["args"]
    } == {"script": "auto"}


def test_each_cortex_api_keeps_its_url(tmp_path):
    apis = [
        cortex.predictor("one"),
        cortex.predictor("two") | {"networking": {"endpoint": "/v1/b"}},
    ]
    cortex.project(tmp_path / "project", apis, {"p.py": "class PythonPredictor: pass"})
    checked("project", "--write", "serve.yaml", cwd=tmp_path)
    _, *written = yaml.safe_load((tmp_path / "serve.yaml").read_text())["applications"]
    assert [(each["name"], each["route_prefix"], each["args"]["api"]) for each in written] == [
        ("one", "/one", "one"),
        ("two", "/v1/b", "two"),
    ]


def test_an_s3_prefix_with_a_script_and_variables_from_outside(tmp_path, s3, monkeypatch):
    for key in ("a/output/model.tar.gz", "b/output/model.tar.gz", "b/source/sourcedir.tar.gz"):
        s3.upload_file(str(tar(tmp_path / "m.tar.gz", {"weights": ""})), "models", f"jobs/{key}")
    write(
        tmp_path,
        {"entry.py": f"import os; assert os.environ['A'] + os.environ['KEY'] == '1=2hush'\n{ECHO}"},
    )
    monkeypatch.setenv("KEY", "hush")
    options = "--script entry.py --env A=1=2 --env KEY --load --write serve.yaml"
    found = checked("s3://models/jobs", *options.split(), cwd=tmp_path)
    assert {name: each["loaded"]["hooks"]["model_fn"] for name, each in found.items()} == {
        "a": "script",
        "b": "script",
    }
    assert "hush" not in (tmp_path / "serve.yaml").read_text()


def test_a_load_fills_the_cache_for_a_node_with_no_index(tmp_path, monkeypatch):
    monkeypatch.setenv("REHOST_CACHE", str(tmp_path / "cache"))
    for name, value in releases.PIP.items():
        monkeypatch.setenv(name, value)
    releases.save("sagemaker-scikit-learn:1.0-1", tmp_path)
    code = "import joblib\ndef model_fn(d): return joblib.load(d + '/model.joblib')"
    write(tmp_path / "forest", {"inference.py": code})
    (before,) = checked(tmp_path / "forest").values()
    assert before["libraries"] == {"scikit-learn": "1.0.2"}
    assert "model.joblib was saved by scikit-learn 1.0.2" in before["libraries_reason"]
    assert "Loading will install" in before["warnings"][0]
    config = cluster.config(8000, [cluster.ingress(), cluster.model("trees", "forest")])
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    for cache in (releases.PIP["UV_CACHE_DIR"], tmp_path / "empty"):
        monkeypatch.setenv("UV_CACHE_DIR", str(cache))
        after = checked("serve.yaml", "--load", cwd=tmp_path)["trees"]
        assert (after["libraries"]["scikit-learn"], after["warnings"]) == ("1.0.2", [])


def test_each_kind_of_container_in_one_folder(tmp_path):
    files = {
        "tf-a/export/Servo/1/saved_model.pb": "",
        "tf-b/1/saved_model.pb": "",
        "trees/xgboost-model": (
            REPOSITORY / "tests/golden/xgboost/models/binary-json/xgboost-model.json"
        ).read_bytes(),
        "own/predictor.py": "from flask import Flask\napp = Flask('/invocations')",
        "old/inference.py": f"from transformers import AdamW, pipeline\n{ECHO}",
    }
    found = checked(write(tmp_path, files))
    assert {name: each.get("contract") for name, each in found.items() if each["ok"]} == {
        "tf-a": "tensorflow", "tf-b": "tensorflow", "trees": "xgboost"
    }  # fmt: skip
    assert "`app: predictor:app`" in found["own"]["problems"][0]
    assert ["AdamW" in each and "Set `image`" in each for each in found["old"]["problems"]] == [
        True
    ]
    assert checked(tmp_path / "own", "--app", "predictor:app")["own"]["contract"] == "web"


def test_loading_finds_what_reading_cannot(tmp_path):
    files = {
        "raises/inference.py": f"1 / 0\n{ECHO}",
        "dies/inference.py": f"import os; os._exit(7)\n{ECHO}",
    }
    assert all(each["ok"] for each in checked(write(tmp_path, files)).values())
    found = checked(tmp_path, "--load")
    assert "line 1, in <module>: ZeroDivisionError" in found["raises"]["problems"][0]
    assert "status 7" in found["dies"]["problems"][0]


@pytest.mark.parametrize(
    ("addresses", "names"),
    [
        (["/m/churn.tar.gz", "/m/model.tar.gz", "hf://a/b"], ["churn", "model", "b"]),
        (["/m/a/model.tar.gz", "/m/b/output/model.tar.gz"], ["a", "b"]),
        (["/a/1/model.zip", "/a/2/model.zip", "/b/1/model.zip"], ["a-1", "2", "b-1"]),
        (["/old/x.mar", "/new/x.mar"], ["old-x", "new-x"]),
        (["/x.zip", "/x.mar", "/ingress", "/Café [1].zip"], ["x", "x-2", "ingress-2", "Cafe-1"]),
    ],
)
def test_names(addresses, names):
    assert naming.distinct(naming.from_addresses(addresses)) == names


@given(st.lists(st.text("ab/ é.", min_size=1), max_size=6))
def test_names_are_always_distinct_and_fit_a_url(addresses):
    names = naming.distinct(naming.from_addresses(addresses))
    assert len(set(names)) == len(addresses)
    assert all(name and name.isascii() and not set(name) & set("/ ") for name in names)


def test_a_script_that_a_variable_names_marks_its_folder_as_one_model(tmp_path):
    write(tmp_path / "m", {"code/serve.py": ECHO, "weights/config.json": '{"model_type": "bert"}'})
    found = checked(tmp_path / "m", "--env", "SAGEMAKER_PROGRAM=serve.py")
    assert [(each["script"], each["ok"]) for each in found.values()] == [("code/serve.py", True)]
    assert "Only --load can tell" in found["m"]["unchecked"]


def test_a_training_jobs_script_is_found_beside_its_model(tmp_path):
    tar(tmp_path / "job/output/model.tar.gz", {"model.joblib": ""})
    tar(tmp_path / "job/source/sourcedir.tar.gz", {"train.py": ECHO, "other.py": ""})
    (found,) = checked("job", "--load", "--write", "serve.yaml", cwd=tmp_path).values()
    assert (found["ok"], found["script"], found["unchecked"]) == (True, "train.py", None)
    assert "sourcedir.tar.gz" in (tmp_path / "serve.yaml").read_text()


def test_a_built_in_handler_needs_its_packages(tmp_path):
    write(tmp_path, {"MAR-INF/MANIFEST.json": '{"model": {"handler": "image_classifier"}}'})
    (found,) = checked(tmp_path).values()
    assert "will install captum, torchvision" in found["warnings"][0]
    (found,) = checked(tmp_path, "--libraries", "server").values()
    assert "needs torchvision" in found["problems"][-1]


def test_a_configs_variables_stay_as_typed(tmp_path):
    write(
        tmp_path,
        {
            "m/inference.py": f"import os; assert os.environ['V'] + os.environ['N'] == '1.10012345'\n{ECHO}"
        },
    )
    text = "applications:\n- import_path: rehost.deployments:model\n  args: {source: m, env: {V: 1.10, N: 012345}}"
    (tmp_path / "serve.yaml").write_text(text)
    assert checked("serve.yaml", "--load", cwd=tmp_path)["default"]["problems"] == []


def test_requirements_are_resolved_without_installing_them(tmp_path, monkeypatch):
    for name, requires in (("bundled", ["inner"]), ("inner", []), ("left", ["inner==2"])):
        wheel(tmp_path / "wheels", name, "1.0", requires)
    models = {
        "fits": ("import bundled, inner", tmp_path / "wheels/bundled-1.0-py3-none-any.whl"),
        "lacks": ("import inner, torchvision", "inner"),
        "conflicts": ("", "left"),
        "unknown": ("", "absent==1.0"),
    }
    for name, (imports, line) in models.items():
        write(
            tmp_path / "all" / name,
            {"inference.py": f"{imports}\n{ECHO}", "requirements.txt": str(line)},
        )
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    found = checked(tmp_path / "all")
    assert (found["fits"]["ok"], found["fits"]["missing_packages"]) == (True, [])
    assert "[auto, torchvision]" in found["lacks"]["problems"][0]
    assert "inner==2" in found["conflicts"]["problems"][0]
    assert "absent==1.0 cannot be installed" in found["unknown"]["problems"][0]


def test_an_import_that_the_image_lacks_is_a_problem_before_anything_is_installed(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("REHOST_CACHE", str(tmp_path / "cache"))
    for name, value in releases.PIP.items():
        monkeypatch.setenv(name, value)
    files = {
        "had/inference.py": f"import dateutil, google.protobuf, joblib, PIL, yaml\n{ECHO}",
        "lacked/inference.py": f"import lightgbm\n{ECHO}",
    }
    found = checked(write(tmp_path / "all", files), "--image", "sagemaker-scikit-learn:1.2-1")
    assert (
        found["had"]["missing_packages"],
        "[auto, lightgbm]" in found["lacked"]["problems"][0],
    ) == ([], True)


def test_a_load_without_a_gpu_says_what_it_could_not_try(tmp_path, monkeypatch):
    files = {
        "either/inference.py": ECHO,
        "needs/inference.py": f"raise RuntimeError('Found no NVIDIA driver')\n{ECHO}",
        "broken/inference.py": f"1 / 0\n{ECHO}",
    }
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = checked(write(tmp_path, files), "--load", "--env", "USE_GPU=1")
    assert all("has no GPU" in each["warnings"][0] for each in found.values())
    assert {name: (each["ok"], bool(each["unchecked"])) for name, each in found.items()} == {
        "either": (True, False), "needs": (True, True), "broken": (False, False)
    }  # fmt: skip


def test_a_folder_of_another_family_is_one_refused_model(tmp_path):
    files = {"flow/bento.yaml": "", "flow/data/model/saved_model.pb": "", "echo/inference.py": ECHO}
    found = checked(write(tmp_path, files))
    assert (list(found), "BentoML" in found["flow"]["problems"][0]) == (["echo", "flow"], True)


def test_no_variables_value_is_shown_or_written_for_others_to_read(tmp_path):
    code = f"import os\n{ECHO}raise ValueError(os.environ['PLAIN'])"
    write(tmp_path, {"good/code/inference.py": ECHO, "bad/code/inference.py": code})
    beside = write(tmp_path, {"serve.yaml.secrets": "{}"}) / "serve.yaml.secrets"
    options = "good bad --load --env PLAIN=hunter2 --env USE_GPU=0"
    command = ["check", *options.split(), "--write", "serve.yaml"]
    assert "serve.yaml.secrets exists" in rehost(*command, cwd=tmp_path).stderr
    result = rehost(*command, "--force", cwd=tmp_path)
    config = (tmp_path / "serve.yaml").read_text()
    assert "ValueError: ***" in result.stdout
    assert "hunter2" not in result.stdout + result.stderr + config
    assert beside.stat().st_mode & 0o777 == 0o600
    args = yaml.safe_load(config)["applications"][1]["args"]
    assert (ModelArgs.parse(args).variables()["PLAIN"], args["env"]["USE_GPU"]) == ("hunter2", "0")
    beside.unlink()
    assert (
        "Copy that file to each node" in checked("serve.yaml", cwd=tmp_path)["good"]["problems"][0]
    )


def test_a_variables_value_leaves_the_command_line():
    code = "from rehost.cli.main import check; import sys; check.make_context('check', sys.argv[1:]); print(open('/proc/self/cmdline').read())"
    command = [sys.executable, "-c", code, "model", "--env", "PLAIN=hunter2"]
    assert subprocess.check_output(command, text=True).strip("\0\n ") == "rehost check"
