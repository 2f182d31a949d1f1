import importlib.util
import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from rehost.configs import LoadError
from rehost.handlers.planning import packages
from support import ASSETS, CSV, JSON, NPY, REPOSITORY, close_to, from_npy, local, npy, write

KEY = "SAGEMAKER_SERVE_SECRET_KEY"


@pytest.fixture(scope="module", params=["sdk2", "sdk3"])
def built(request, tmp_path_factory):
    """Archives that a real SDK wrote."""
    assert importlib.util.find_spec("sagemaker") is None
    folder = tmp_path_factory.mktemp(request.param)
    builder = shutil.copy(REPOSITORY / "tests/support/build_with_sdk.py", folder)
    subprocess.run([ASSETS / request.param / "bin/python", builder, folder], check=True)
    keys = json.loads((folder / "keys.json").read_text())
    assert bool(keys["json"]) == (request.param == "sdk2")
    return {name: (folder / name, {KEY: key} if key else {}) for name, key in keys.items()}


@pytest.fixture
def serve(built, load):
    return lambda name, **env: load(built[name][0], env=built[name][1] | env)


@pytest.fixture
def copy(built, tmp_path):
    return lambda name: (shutil.copytree(built[name][0], tmp_path / name), built[name][1])


def test_a_spec_with_all_its_steps_and_a_fixed_path(serve):
    model = serve("json")
    answer = model({"values": [1, 2]}, content_type=None)
    assert (answer.text, answer.content_type) == ('{"result": [3, 6]}', JSON)
    assert (model("{").status, "not valid JSON" in model("{").text) == (400, True)


@pytest.mark.parametrize(
    ("name", "body", "expected"),
    [
        ("text", "é".encode(), "éé".encode()),
        ("bytes", b"\xff", b"\xff\xff"),
        ("frame", b"\xef\xbb\xbfa;b\r\n1;2\r\n", b"2,4\n"),
        ("translated", b"ab", b"BABA"),
        ("numpy", npy(np.arange(2)), npy(np.arange(2) * 2)),
        ("tensor", npy(np.ones(8, np.float32)), npy(np.ones(8, np.float32))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_schema_fixes_the_codecs(serve, name, body, expected):
    answer = serve(name)(body, "anything/else", accept=CSV)
    assert (answer.body, answer.content_type) == (expected, CSV)


def test_bare_models(serve):
    assert serve("sklearn")([[2]]).json == close_to([6.0])
    model = serve("xgboost", MODEL_CLASS_NAME="xgboost.XGBRegressor")
    assert from_npy(model(npy(np.eye(2)), NPY).body).tolist() == [7, 7]
    with pytest.raises(LoadError, match="MODEL_CLASS_NAME"):
        serve("xgboost")
    with pytest.raises(LoadError, match="TensorFlow Serving"):
        serve("schema-only")


def test_a_changed_pickle_or_a_wrong_key_is_refused_before_unpickling(copy, load, tmp_path):
    folder, env = copy("text")
    with pytest.raises(LoadError, match=KEY):
        load(folder, env={} if env else {KEY: "0" * 64})
    write(folder, {"code/serve.pkl": f"cos\nmkdir\n(V{tmp_path}/ran\ntR."})
    with pytest.raises(LoadError, match="does not match the hash"):
        load(folder, env=env)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_with_bytecode_runs_on_its_own_python_or_not_at_all(copy):
    def built_on(version, name):
        folder, env = copy(name)
        path = folder / "code/metadata.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"python_version": version}))
        return partial(local.planned, folder, env=env)

    plain = built_on("3.8.10", "sklearn")()
    assert (plain.args.python, "built on Python 3.8" in plain.plan.recipe.report.warnings[0]) == (
        None,
        True,
    )
    with_bytecode = built_on("3.8.10", "text")
    assert with_bytecode().args.python == "3.8"
    with pytest.raises(LoadError, match="bytecode of Python 3.8, which Python 3.9 cannot"):
        with_bytecode(python="3.9")
    with pytest.raises(LoadError, match="bytecode of Python 3.7"):
        built_on("3.7.16", "bytes")()


def test_shared_libs_load_in_any_order(copy, load):
    folder, env = copy("native")
    libraries = write(
        folder / "shared_libs",
        {"z.c": "int z(){return 3;}", "outer.c": "int z(); int outer(){return z();}"},
    )
    for command in (
        "z.c -o libzinner.so -Wl,-soname,libzinner.so",
        "outer.c -o libouter.so -Wl,-soname,libouter.so -L. -lzinner",
    ):
        subprocess.run(["cc", "-shared", "-fPIC", *command.split()], cwd=libraries, check=True)
    assert load(folder, env=env)("a").text == "aaa"


def test_translators_get_the_content_type_and_accept(serve):
    assert serve("labelled")("x", "a/in", "a/out").text == "a/in a/in a/out"


def test_the_sdks_own_requirement_is_not_installed(copy):
    folder, env = copy("text")
    write(folder, {"code/requirements.txt": "sagemaker[huggingface]>=2.199\n"})
    prepared = packages.prepare(local.planned(folder, env=env | {"PIP_NO_INDEX": "1"}))
    assert prepared.python.executable == sys.executable


def test_the_steps_are_skipped_where_the_archives_own_script_skipped_them(copy, load):
    """The SDK writes this script for XGBoost's image."""
    folder, env = copy("stepped")
    assert load(folder, env=env)("a").text == "(aa)"
    (script,) = ASSETS.glob("sdk3/lib/*/*/sagemaker/serve/*/torchserve/xgboost_inference.py")
    shutil.copy(script, folder / "code/inference.py")
    assert load(folder, env=env)("a").text == "aa"


def test_what_cannot_load_is_refused_by_the_plan(built):
    for name, env, message in [
        ("xgboost", {}, "MODEL_CLASS_NAME"),
        ("schema-only", {}, "MLFLOW_MODEL_FLAVOR"),
        ("text", {"SAGEMAKER_INFERENCE_CODE_DIRECTORY": "/a"}, "CODE_DIRECTORY is for a custom"),
    ]:
        with pytest.raises(LoadError, match=message):
            local.planned(built[name][0], env=built[name][1] | env)
