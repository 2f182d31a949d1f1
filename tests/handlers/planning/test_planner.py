import ast
import gc
import json
from dataclasses import asdict

import pytest
from rehost.configs import LoadError
from rehost.handlers.planning import planner
from rehost.handlers.planning.detection import outline, registry
from rehost.handlers.planning.plan import Plan
from support import tar, write
from support.local import planned

HOOKS = "\ndef model_fn(d): pass\ndef predict_fn(d, m): pass\n"


@pytest.mark.parametrize("packed", [False, True])
def test_a_plan_is_json_and_is_made_once(tmp_path, monkeypatch, packed):
    def source(code):
        files = {"code/inference.py": code + HOOKS}
        return tar(tmp_path / "m.tar.gz", files) if packed else write(tmp_path, files)

    monkeypatch.setenv("VAULT", "hunter2")
    made = planned(source(""), env={"KEY": {"from_env": "VAULT"}}).plan
    sent = json.dumps(asdict(made))
    assert "hunter2" not in sent
    with monkeypatch.context() as patch:
        patch.delattr(registry, "detect")
        fetched = planner.fetch(Plan.from_json(json.loads(sent)))
    assert (fetched.script.read_text(), fetched.archive.env) == (HOOKS, {"KEY": "hunter2"})


def test_an_endpoints_variables_fill_only_what_is_unset(tmp_path):
    env = {"SAGEMAKER_MODEL_SERVER_TIMEOUT": "90", "SAGEMAKER_MODEL_SERVER_WORKERS": "4"}
    args = planned(write(tmp_path, {"inference.py": HOOKS}), env=env, gpus=1, timeout_s=5).args
    assert (args.timeout_s, args.workers, args.replicas, args.gpus) == (5, 4, 1, 1)
    assert planned(tmp_path).args.workers == 1


@pytest.mark.parametrize(
    ("code", "files", "preload"),
    [
        ('"doc"\nimport os, torch\nfrom sklearn import svm', {}, ["torch", "sklearn:svm"]),
        ("import os, scipy\nos.environ['HF_HOME'] = 'x'\nimport transformers", {}, ["scipy"]),
        ("import torch, transformers", {}, ["torch", "transformers"]),
        ("import helper, torch", {}, []),
        ("import tensorflow, torch", {}, []),
        ("import joblib", {"code/joblib.py": ""}, []),
    ],
)
def test_only_a_scripts_opening_imports_are_made_before_the_fork(tmp_path, code, files, preload):
    write(tmp_path, {"code/inference.py": code + HOOKS, **files})
    loader, *libraries = planned(tmp_path, workers=2).plan.preload
    assert (loader.startswith("rehost."), libraries) == (True, preload)
    assert planned(tmp_path).plan.preload == ([] if "transformers" in code else [loader, *preload])


def test_syntax_that_only_the_models_python_reads_needs_its_contract_named(tmp_path):
    write(tmp_path, {"inference.py": "import sklearn\nlater syntax" + HOOKS})
    with pytest.raises(LoadError, match="newer Python than the server's, set `contract`"):
        planned(tmp_path, python="3.99")
    assert planned(tmp_path, python="3.99", contract="sklearn").plan.contract == "sklearn"


def test_a_script_is_read_while_a_finalizer_parses_other_code(tmp_path):
    """As one does that logs a traceback."""
    script = write(tmp_path, {"a.py": "def model_fn(d): return [d]\n" * 500}) / "a.py"
    gc.callbacks.append(lambda *_: ast.parse("1"))
    try:
        assert outline.of(script).functions == {"model_fn"}
    finally:
        gc.callbacks.pop()
    assert gc.isenabled()
