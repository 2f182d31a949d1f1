"""What planning makes of an MLflow model's files, its image and its container's variables."""

import json
import pickle

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from rehost.cli.check import findings
from rehost.configs import LoadError, ModelArgs
from rehost.configs.sagemaker.translation import Translation
from rehost.handlers.codecs import limits
from rehost.handlers.contracts.mlflow import bounds
from rehost.handlers.errors import TooLarge
from rehost.handlers.planning import discovery, wanted
from support import mlflow_models, releases, tar, write
from support.local import planned
from support.surfaces import REFUSED, SET, UNUSED
from support.wheels import wheel

ACCOUNT = "123456789012.dkr.ecr.us-east-1.amazonaws.com/"
OF_CLIENT = {"MLFLOW_DEPLOYMENT_FLAVOR_NAME": "python_function", "SERVING_ENVIRONMENT": "SageMaker"}
HOOKS = "def model_fn(d): pass\ndef transform_fn(m, b, c, a): return b"
HANDLE = "def handle(data, context): pass"
MAR = {"MAR-INF/MANIFEST.json": '{"model": {"handler": "h.py"}}', "h.py": HANDLE}
CONDA = (
    "dependencies:\n- python=3.9.18\n- pip<=23.0\n- pip:\n  - mlflow==1.20.2\n  - from-conda-file"
)


def model(requirements="mlflow==2.9.2", saved_by="2.9.2", python="3.10.13", **flavor):
    env = {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}
    flavors = {"python_function": {"loader_module": "mlflow.sklearn", "env": env, **flavor}}
    return {
        "MLmodel": json.dumps({"flavors": flavors, "mlflow_version": saved_by}),
        "conda.yaml": CONDA,
        "python_env.yaml": f"python: {python}\nbuild_dependencies: [pip==23.0, setuptools==58.1.0, wheel]\ndependencies: [-r requirements.txt]",
        "requirements.txt": requirements,
    }


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


@pytest.fixture
def plan(tmp_path):
    return lambda files, **args: planned(write(tmp_path / "m", files), **args)


@pytest.mark.parametrize(
    ("more", "args", "contract"),
    [
        ({"model.xgb": "", "model.pkl": "", "data/model/saved_model.pb": "", "metadata/MLmodel": ""}, {}, "mlflow"),
        ({"code/inference.py": "def clean(text): 'How to handle text.'"}, {}, "mlflow"),
        ({}, {"image": f"{ACCOUNT}churn:latest"}, "mlflow"),
        ({}, {"image": f"{ACCOUNT}churn@sha256:12"}, "mlflow"),
        ({}, {"image": "mlflow-pyfunc-servable"}, "mlflow"),
        ({"code/inference.py": HOOKS}, {"image": "mlflow-pyfunc:2.9.2"}, "mlflow"),
        ({"code/inference.py": HOOKS}, {"image": "churn", "env": OF_CLIENT}, "mlflow"),
        ({"code/inference.py": HOOKS}, {"env": OF_CLIENT}, "sagemaker"),
        ({"code/inference.py": HOOKS}, {"image": "mlflow-pyfunc:2.9.2", "contract": "sagemaker"}, "sagemaker"),
        ({"code/inference.py": HOOKS}, {"image": "sagemaker-scikit-learn:1.2-1"}, "sklearn"),
        (MAR, {}, "mms"),
        (MAR, {"image": "our-torchserve:1"}, "mms"),
        ({"handler.py": HANDLE}, {}, "mms"),
        ({"code/events.py": HANDLE}, {"image": "mlflow-pyfunc:2.9.2"}, "mlflow"),
        ({"code/events.py": HANDLE}, {"image": "churn", "env": OF_CLIENT}, "mlflow"),
        ({"model-settings.json": "{}"}, {"image": "mlflow-pyfunc:2.9.2"}, "mlflow"),
    ],
)  # fmt: skip
def test_mlmodel_comes_before_other_signs_but_not_before_another_server(plan, more, args, contract):
    assert plan(model() | more, **args).plan.contract == contract


def test_a_script_that_loads_the_model_itself_still_serves_and_reports_to_nobody(spawn, tmp_path):
    code = """
    import mlflow.pyfunc, pandas
    from mlflow.environment_variables import MLFLOW_DISABLE_TELEMETRY, MLFLOW_MODEL_CATALOG_URI
    def model_fn(folder):
        assert MLFLOW_DISABLE_TELEMETRY.get() and not MLFLOW_MODEL_CATALOG_URI.get()
        return mlflow.pyfunc.load_model(folder)
    def transform_fn(model, body, kind, accept): return str(model.predict(pandas.DataFrame([[1, 2]]))[0])
    """
    script = write(tmp_path / "own", {"serve.py": code}) / "serve.py"
    source = mlflow_models.write_model(tmp_path / "m")
    assert spawn(source, script=str(script), env=releases.PIP | OF_CLIENT)("1").text == "3"


def test_models_are_found_in_folders_and_archives_as_people_save_them(tmp_path):
    saved = {
        name: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n" for name, text in model().items()
    }
    write(tmp_path / "all/a", saved | {"._MLmodel": b"\0"})
    tar(tmp_path / "all/b.tar.gz", {f"model/{name}": text for name, text in model().items()})
    found = discovery.addresses(ModelArgs(source=str(tmp_path / "all")))
    asked = [wanted.of(planned(each)) for each in found]
    assert [(each.pythons, each.requirements) for each in asked] == [
        (("3.10",), ("mlflow==2.9.2",))
    ] * 2
    with pytest.raises(LoadError, match="The folder a is an MLflow model"):
        planned(tmp_path / "all")


@pytest.mark.parametrize(
    ("recorded", "args", "lines"),
    [
        ("mlflow==2.8.0", {}, "mlflow==2.8.0"),
        ("mlflow", {}, "mlflow==2.9.2"),
        ("mlflow[gateway]<3,>=2.1", {}, "mlflow[gateway]==2.9.2"),
        ("", {}, "mlflow==2.9.2"),
        ("mlflow-skinny", {}, "mlflow-skinny==2.9.2"),
        ("mlflow==2.8.0", {"image": f"{ACCOUNT}mlflow-pyfunc:2.22.5"}, "mlflow==2.22.5"),
        ("mlflow==2.8.0", {"image": "our-mlflow:2.22.5"}, "mlflow==2.22.5"),
        ("mlflow==2.8.0", {"image": "mlflow-pyfunc:latest"}, "mlflow==2.8.0"),
        ("mlflow==2.8.0", {"image": "churn:2.22.5"}, "mlflow==2.8.0"),
        ("mlflow==2.8.0", {"image": "churn:1.0.0", "env": OF_CLIENT}, "mlflow==2.8.0"),
        ("mlflow==2.8.0", {"image": "churn:2.8.0", "env": OF_CLIENT}, "mlflow==2.8.0"),
        ("mlflow-skinny==2.8.0", {"image": "mlflow-pyfunc:2.9.0"}, "mlflow==2.9.0 mlflow-skinny==2.9.0"),
        ("wheels/mlflow-2.8.0-py3-none-any.whl", {"image": "mlflow-pyfunc:2.9.0"}, "mlflow==2.9.0"),
        ("mlflow==2.8.0", {"image": "mlflow-pyfunc:2.9.0", "requirements": ["auto", "mlflow==3.1.0"]}, "mlflow==3.1.0"),
        ("mlflow==2.8.0\nother", {"requirements": "skip"}, "mlflow==2.8.0"),
        ("mlflow==2.8.0\nother", {"requirements": ["own"]}, "own mlflow==2.8.0"),
    ],
)  # fmt: skip
def test_the_release_is_the_images_or_the_pins_or_the_savers(plan, recorded, args, lines):
    assert wanted.of(plan(model(recorded), **args)).requirements == tuple(lines.split())


@pytest.mark.parametrize(
    ("recorded", "limits"),
    [
        ("mlflow==1.20.2", "flask<3 numpy<2 pandas<2 protobuf<3.21 setuptools<81"),
        ("mlflow==1.30.1\npandas==2.0.3\nFlask", "numpy<2 setuptools<81"),
        ("mlflow==2.20.4", "flask<4 pandas<3 setuptools<81"),
        ("mlflow==3.19.0", "setuptools<81"),
    ],
)
def test_an_old_release_gets_packages_that_it_works_with(plan, recorded, limits):
    assert [
        line for line in wanted.of(plan(model(recorded))).packages if "<" in line
    ] == limits.split()


@pytest.mark.parametrize(
    ("files", "python", "lines"),
    [
        (model(python="3.10"), "3.10", "mlflow==2.9.2"),
        (model(python="3.7.12"), "3.8", "mlflow==2.9.2"),
        (model(env="conda.yaml"), "3.10", "mlflow==2.9.2"),
        (without(model(), "python_env.yaml"), "3.9", "mlflow==2.9.2"),
        (without(model(), "python_env.yaml", "requirements.txt"), "3.9", "mlflow==1.20.2 from-conda-file"),
        (without(model(python_version="3.11.2"), "python_env.yaml") | {"conda.yaml": "dependencies: [python>=3.8]"}, "3.11", "mlflow==2.9.2"),
        ({"MLmodel": model(env=None, python_version="3.12.1")["MLmodel"]}, "3.12", "mlflow==2.9.2"),
    ],
)  # fmt: skip
def test_the_environment_is_read_from_the_files_that_the_model_has(plan, files, python, lines):
    asked = wanted.of(plan(files))
    assert (asked.pythons, asked.requirements) == ((python,), tuple(lines.split()))


def test_check_resolves_included_files_and_wheels_and_reports_what_cannot_be_had(tmp_path):
    def problems(constraint):
        files = {"more.txt": "wheels/own-1.0-py3-none-any.whl", "constraints.txt": constraint}
        args = {"source": str(write(source, files)), "env": releases.PIP}
        (found,) = findings.examine_named([("a", args)])
        return " ".join(found.problems)

    source = mlflow_models.write_model(tmp_path)
    with (source / "requirements.txt").open("a") as file:
        file.write("\n-r more.txt\n-c constraints.txt")
    wheel(source / "wheels", "own", "1.0")
    assert problems("own<2") == ""
    assert "cannot be installed" in problems("own>1")


@pytest.mark.parametrize(
    ("files", "args", "message"),
    [
        ({"MLmodel": ""}, {}, "MLmodel is empty or damaged"),
        ({"MLmodel": "a: ["}, {}, "MLmodel cannot be read"),
        ({"MLmodel": "flavors: {mleap: {}, spark: {}}"}, {}, "no python_function.*mleap, spark"),
        (model(loader_module="mlflow.spark"), {}, "mlflow.spark needs Java"),
        (model(loader_module="mlflow.h2o"), {}, "mlflow.h2o needs Java"),
        (model(loader_module="databricks.feature_store.mlflow_model"), {}, "feature store"),
        (model(model_path="model.pkl"), {}, "names model.pkl, which is missing"),
        (model(artifacts={"a": {"path": "artifacts/a.bin", "uri": "a"}}), {}, "names artifacts/a.bin, which"),
        (model(model_code_path="/home/ada/agent.py"), {}, "names agent.py, which is missing"),
        (model("mlflow==1.11.0"), {}, "1.11.0 may open a file.*mlflow==1.20.2"),
        (model() | {"model-settings.json": "{}"}, {}, "MLServer, which rehost does not serve"),
        (model() | {"bento.yaml": ""}, {}, "BentoML service, which rehost does not serve"),
        (without(model(), "requirements.txt"), {}, "requirements.txt is missing"),
        ({"MLmodel": model()["MLmodel"]}, {}, "conda.yaml and python_env.yaml, which the folder lacks"),
        (model() | {"conda.yaml": CONDA + "\n- conda-forge::gdal=3.6"}, {}, "needs conda-forge::gdal=3.6 from conda"),
        (model("mlflow", saved_by=""), {}, "does not record one release"),
        (model("mlflow<2"), {}, "does not record one release"),
        (model(), {"image": "churn:2.22.5", "env": OF_CLIENT}, "name the image mlflow-pyfunc:2.22.5"),
        (model(python_model="a.pkl") | {"a.pkl": ""}, {"python": "3.11"}, "bytecode of Python 3.10.*Remove `python`"),
        (model(python="3.7.1") | {"a.pkl": pickle.dumps("CodeType")}, {}, "bytecode of Python 3.7"),
        ({"model.pkl": ""}, {"image": "mlflow-pyfunc:2.9.2"}, "has the file MLmodel at its top"),
        ({"model.pkl": ""}, {"image": "churn", "env": {"SERVING_ENVIRONMENT": "SageMaker"}}, "has the file MLmodel"),
    ],
)  # fmt: skip
def test_what_cannot_be_served_is_refused_by_name(plan, files, args, message):
    with pytest.raises(LoadError, match=message):
        plan(files, **args)


@pytest.mark.parametrize("requirements", [["auto", "GDAL==3.6"], ["scikit-learn"]])
def test_requirements_can_stand_in_for_a_conda_package(plan, requirements):
    files = model() | {"conda.yaml": CONDA + "\n- gdal=3.6"}
    assert requirements[-1] in wanted.of(plan(files, requirements=requirements)).requirements


# All that mlflow/models/container and the scoring server read, from 1.30 to 3.19.
VARIABLES = [
    ("DISABLE_NGINX", UNUSED, "true"),
    ("ENABLE_MLSERVER", REFUSED, "True"),
    ("ENABLE_MLSERVER", UNUSED, "False"),
    ("GUNICORN_CMD_ARGS", SET, "--timeout 90 -k gevent --preload --workers=3", {"timeout_s": 90, "workers": 3}),
    ("GUNICORN_CMD_ARGS", REFUSED, "--env A=1"),
    ("GUNICORN_CMD_ARGS", REFUSED, "-w 'many"),
    ("MLFLOW_DEPLOYMENT_FLAVOR_NAME", REFUSED, "mleap"),
    ("MLFLOW_DEPLOYMENT_FLAVOR_NAME", UNUSED, "python_function"),
    ("MLFLOW_DISABLE_ENV_CREATION", UNUSED, "true"),
    ("MLFLOW_MODELS_WORKERS", SET, "3", {"workers": 3}),
    ("MLFLOW_MODELS_WORKERS", REFUSED, "many"),
    ("MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT", SET, "90", {"timeout_s": 90}),
    ("MLSERVER_INFER_WORKERS", UNUSED, "3"),  # It is read only with ENABLE_MLSERVER.
    ("PREDICTIONS_WRAPPER_ATTR_NAME", UNUSED, ""),  # test_mlflow.py sets this and the next.
    ("SERVING_MODEL_CONFIG", REFUSED, "[1]"),
    ("SERVING_ENVIRONMENT", UNUSED, "SageMaker"),
    ("UVICORN_APP_DIR", REFUSED, "/app"),
    ("UVICORN_ENV_FILE", REFUSED, ".env"),
]  # fmt: skip


@pytest.mark.parametrize("row", VARIABLES, ids=str)
def test_each_variable_sets_a_key_is_refused_or_has_no_bearing(plan, row):
    (name, verdict, value, *changes), files = row, model("mlflow==2.20.4")
    if verdict == REFUSED:
        with pytest.raises(LoadError, match=name):
            plan(files, env={name: value})
        return
    usual, found = plan(files).plan, plan(files, env={name: value}).plan
    assert found.settings == usual.settings | {"env": {name: value}} | dict(*changes)


def test_a_variable_that_the_release_does_not_read_is_named(plan):
    env = {"SERVING_MODEL_CONFIG": "{}", "PREDICTIONS_WRAPPER_ATTR_NAME": "a"}
    warnings = plan(model(), env=env).plan.warnings
    assert all(
        f"2.9.2 does not read {name}" in text for name, text in zip(env, warnings, strict=True)
    )


def test_an_endpoint_of_mlflows_client_translates_to_a_model_that_plans(tmp_path):
    container = {"Image": f"{ACCOUNT}mlflow-pyfunc:2.22.5", "Environment": OF_CLIENT}
    container["ModelDataUrl"] = str(tar(tmp_path / "model.tar.gz", model()))

    class Account:
        def describe(self, kind, name):
            return {"PrimaryContainer": container}

    made = Translation(Account(), {}, "flow").model("flow")
    assert made.result == "ready"
    assert wanted.of(planned(**made.models["flow"])).requirements == ("mlflow==2.22.5",)


_KEYS = st.sampled_from(["inputs", "instances", "index", "columns", "data", "a"])
_VALUES = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner), max_leaves=12)  # fmt: skip


@settings(max_examples=50)
@given(_VALUES, st.binary())
def test_the_bounds_leave_any_small_body_to_mlflow(value, body):
    bounds.check_json(value)
    bounds.check_csv(body)
    bounds.check_parquet(b"PAR1" + body + len(body).to_bytes(4, "little") + b"PAR1")


def test_a_parquet_file_is_measured_before_it_is_read(tmp_path):
    column = pyarrow.chunked_array([pyarrow.nulls(1 << 22, pyarrow.bool_())] * 33)
    parquet.write_table(pyarrow.table({"a": column}), tmp_path / "a", write_statistics=False)
    with pytest.raises(TooLarge):
        bounds.check_parquet((tmp_path / "a").read_bytes())


@pytest.mark.parametrize("kind", [pyarrow.string(), pyarrow.binary(100_000)], ids=str)
@pytest.mark.parametrize("nesting", ["none", "list", "struct"])
def test_a_value_that_parquet_stores_once_counts_for_each_row(tmp_path, monkeypatch, kind, nesting):
    def body(rows):
        column = pyarrow.array(["a" * 100_000] * rows + ["b" * 100_000, None]).cast(kind)
        if nesting == "list":
            column = pyarrow.ListArray.from_arrays([0, len(column)], column)
        if nesting == "struct":
            column = pyarrow.StructArray.from_arrays([column], ["inner"])
        parquet.write_table(pyarrow.table({"a": column, "n": range(len(column))}), tmp_path / "a")
        return (tmp_path / "a").read_bytes()

    monkeypatch.setattr(limits, "MAX_BYTES", 2_000_000)
    bounds.check_parquet(body(5))
    with pytest.raises(TooLarge):
        bounds.check_parquet(body(30))
