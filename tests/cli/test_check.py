import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from ray.serve.schema import ServeDeploySchema
from rehost.cli import naming
from support import REPOSITORY, cortex, rehost, tar, write

ECHO = "def model_fn(d): pass\ndef transform_fn(m, body, c, a): return body\n"


def checked(*arguments, cwd=None):
    result = rehost("check", "--json", *arguments, cwd=cwd)
    models = {each["name"]: each for each in json.loads(result.stdout)["models"]}
    assert result.returncode == (not all(each["ok"] for each in models.values()))
    return models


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
    assert config | {"applications": []} == shipped | {"applications": []}

    (tmp_path / "serve.yaml").write_text("mine")
    refused = rehost("check", "all", "--write", "serve.yaml", cwd=tmp_path)
    assert (refused.returncode, (tmp_path / "serve.yaml").read_text()) == (2, "mine")
    rehost("check", "all", "--write", "serve.yaml", "--force", cwd=tmp_path)
    assert "job-0" in (tmp_path / "serve.yaml").read_text()


def test_what_each_model_needs(tmp_path):
    files = {
        "absent/inference.py": f"import helper, sagemaker_inference\n{ECHO}",
        "absent/helper.py": "import cv2\ntry: import apex\nexcept ImportError: pass",
        "pinned/code/inference.py": f"import dial\n{ECHO}",
        "pinned/code/requirements.txt": "dial==1.0\nray==1.13",
        "paths/inference.py": f"A, B = '/opt/ml/model/w', '/mnt/efs/gone'\n{ECHO}",
        "gpu/inference.py": "import torch\ndef model_fn(d): return torch.nn.ReLU().cuda()",
        "either/inference.py": "import torch\ndef model_fn(d):\n if torch.cuda.is_available(): d.cuda()",
        "misnamed/serve.py": ECHO,
        "both/inference.py": f"{ECHO}def predict_fn(d, m): pass",
    }
    found = checked(write(tmp_path / "all", files), "--write", tmp_path / "serve.yaml")
    assert [name for name, each in found.items() if not each["ok"]] == [
        "absent",
        "both",
        "misnamed",
    ]
    assert found["absent"]["missing_packages"] == ["apex", "opencv-python-headless"]
    assert len(found["absent"]["problems"]) == 1
    assert (found["pinned"]["unmet_pins"], found["pinned"]["ignored_pins"]) == (
        ["dial==1.0"],
        ["ray==1.13"],
    )
    assert found["paths"]["fixed_paths"] == ["/mnt/efs/gone", "/opt/ml/model/w"]
    assert ["/mnt/efs/gone" in warning for warning in found["paths"]["warnings"]] == [True]
    assert (found["gpu"]["gpus"], found["either"]["gpus"]) == (1, 0)
    assert (found["gpu"]["contract"], found["gpu"]["hooks"]) == ("pytorch", ["model_fn"])
    assert "SAGEMAKER_PROGRAM" in found["misnamed"]["problems"][0]
    assert "gpus: 1" in (tmp_path / "serve.yaml").read_text()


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
