import io
import pickle
import re
import zipfile

import joblib
import numpy as np
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from rehost.configs import LoadError
from rehost.handlers.planning import wanted
from rehost.handlers.planning.libraries import images, provenance
from sklearn.linear_model import LinearRegression
from support import REPOSITORY, close_to, indexes, releases, write
from support.local import planned
from support.wheels import wheel

SCRIPT = """
import joblib
def model_fn(d): return joblib.load(d + "/model.joblib")
"""
NO_INDEX = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}
ACCOUNT = "123456789012.dkr.ecr.us-east-1.amazonaws.com/"


def marked_as(version, folder, script=SCRIPT):
    """A model that any release can load, and whose mark names this one."""
    content = pickle.dumps(LinearRegression().fit([[0], [1]], [0, 2]), 3)
    mark = re.search(rb"_sklearn_versionq.X.\0\0\0([\d.]+)", content, re.DOTALL)
    assert len(mark[1]) == len(version)
    content = content[: mark.start(1)] + version.encode() + content[mark.end(1) :]
    return write(folder, {"model.joblib": content, "code/inference.py": script})


@pytest.mark.parametrize(
    ("name", "contract", "python", "library"),
    [
        ("sagemaker-scikit-learn:1.2-1-cpu-py3", "sklearn", "3.9", "scikit-learn 1.2.1"),
        ("sagemaker-scikit-learn:1.2-1-1", "sklearn", "3.10", "scipy 1.9.3"),
        ("sagemaker-scikit-learn:1.4-2-py312", "sklearn", "3.12", "scikit-learn 1.4.2"),
        ("sagemaker-xgboost:1.5-1-arm64", "xgboost", "3.8", "xgboost 1.5.2"),
        ("pytorch-inference:2.1-cpu-py310", "pytorch", "3.10", "torch 2.1.0"),
        ("pytorch-inference:1.10.0-cpu-py38", "pytorch", "3.8", "torch 1.10.0"),
        ("pytorch-inference-graviton:1.12.1-cpu-py38", "pytorch", "3.8", "torch 1.12.1"),
        ("huggingface-pytorch-inference:2.1.0-transformers4.37.0-gpu-py310-cu118", "huggingface", "3.10", "transformers 4.37.0"),
        ("tensorflow-inference:2.20-cpu@sha256:00", "tensorflow", "3.12", "numpy 1.26.4"),
    ],
)  # fmt: skip
def test_what_an_image_says(name, contract, python, library):
    image, (package, version) = images.read(ACCOUNT + name, False), library.split()
    assert (image.contract, image.python, image.libraries[package]) == (contract, python, version)


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ({"image": "pytorch-inference-neuronx:2.1"}, "Inferentia"),
        ({"image": "team/own:latest"}, "not an image that rehost knows.*`app`"),
        ({"image": "team/own:latest", "contract": "sklearn"}, "does not know.*`requirements`"),
        ({"image": "sagemaker-scikit-learn:1.3-1"}, "does not know.*1.2-1.*`contract: sklearn`"),
        ({"image": "sagemaker-scikit-learn@sha256:00"}, "does not know"),
        ({"image": "pytorch-inference:1.1.0-cpu-py3"}, "does not know"),
        ({"image": "sagemaker-scikit-learn:0.20.0-cpu-py3"}, "no wheel.*0.22.2.post1"),
        ({"libraries": "image"}, "needs the key `image`"),
    ],
)
def test_an_image_that_cannot_be_stood_in_for_is_refused(tmp_path, args, reason):
    source = marked_as("1.2.1", tmp_path)
    with pytest.raises(LoadError, match=reason):
        planned(source, **args)
    if "does not know" in reason:
        assert planned(source, **args, libraries="server").plan.libraries.releases == {}


def test_an_image_chooses_the_contract_and_the_workers(tmp_path):
    source = write(tmp_path, {"inference.py": "def model_fn(d): pass"})
    image, env = "pytorch-inference:2.1", {"SAGEMAKER_MODEL_SERVER_WORKERS": "3"}
    found = planned(source, image=image)
    assert (found.plan.contract, found.args.workers) == ("pytorch", "auto")
    assert planned(source, image=image, gpus=1).args.workers == 1
    assert planned(source, image=image, env=env).args.workers == 3


@pytest.mark.parametrize(
    ("args", "package", "backend"),
    [
        ({"image": "pytorch-inference:1.12.1-gpu-py38"}, "torch", "cpu"),
        ({"image": "pytorch-inference:1.12.1-gpu-py38", "gpus": 1}, "torch", "cu113"),
        ({"image": "pytorch-inference:1.12.1-gpu-py38-cu116", "gpus": 1}, "torch", "cu116"),
        ({"contract": "tensorflow"}, "tensorflow-cpu", "cpu"),
        ({"contract": "tensorflow", "gpus": 1}, "tensorflow[and-cuda]", "auto"),
        ({"contract": "tensorflow", "gpus": 1, "libraries": "server"}, "tensorflow-cpu", "auto"),
        ({"contract": "tensorflow", "requirements": ["tensorflow-text"]}, "tensorflow", "cpu"),
    ],
)
def test_the_build_suits_the_device(tmp_path, args, package, backend):
    source = REPOSITORY / "tests/inputs/keras2_savedmodel"
    if "image" in args:
        source = write(tmp_path, {"inference.py": "def model_fn(d): pass"})
    asked = wanted.of(planned(source, **args))
    assert (package in asked.packages, asked.torch_backend) == (True, backend)


@pytest.mark.parametrize(
    ("args", "is_added"),
    [
        ({"image": releases.HUGGING_FACE}, True),
        ({"image": releases.PYTORCH, "requirements": ["sentence-transformers"]}, True),
        ({"image": releases.PYTORCH}, False),
        ({"image": releases.HUGGING_FACE, "accelerate": False}, False),
        ({"image": releases.HUGGING_FACE, "gpus": 1}, False),
        ({"image": "huggingface-pytorch-inference:1.9.1-transformers4.12.3-cpu-py38"}, False),
    ],
)
def test_onnx_runtime_is_added_to_an_image_only_for_the_fast_paths(tmp_path, args, is_added):
    source = write(tmp_path, {"inference.py": "def model_fn(d): pass"})
    assert ("onnxruntime" in wanted.of(planned(source, **args)).preinstalled) == is_added


@pytest.mark.parametrize("protocol", range(6))
def test_a_mark_is_found_in_every_protocol(tmp_path, protocol):
    for value in (LinearRegression(), {"model": LinearRegression()}, [LinearRegression()]):
        (tmp_path / "m").write_bytes(pickle.dumps(value, protocol))
        assert provenance.read(tmp_path / "m").versions == {"scikit-learn": sklearn.__version__}


@pytest.mark.parametrize("compress", [0, 3, "gzip", "bz2", "xz", "lzma"])
def test_a_mark_is_found_behind_large_arrays_in_any_packing(tmp_path, compress):
    model = LinearRegression()
    model.coef_ = np.zeros(1_500_000)
    joblib.dump(model, tmp_path / "m", compress=compress)
    assert provenance.read(tmp_path / "m").versions == {"scikit-learn": sklearn.__version__}


@given(
    st.sampled_from([b"", b"\x80\x04", b"\x78\x9c", b"BZh", b"binf", b'{"learner"']),
    st.binary(max_size=200),
)
def test_no_file_makes_reading_marks_fail(tmp_path_factory, start, rest):
    path = tmp_path_factory.getbasetemp() / "any"
    path.write_bytes(start + rest)
    assert provenance.read(path).versions == {}


def test_reading_marks_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    planned(write(tmp_path / "m", {"model.joblib": pickle.dumps(Trap()), "inference.py": SCRIPT}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("args", [{}, {"image": "sagemaker-scikit-learn:1.4-2"}])
def test_a_release_that_cannot_be_had_fails_the_load(spawn, tmp_path, args):
    source = marked_as("1.1.3", tmp_path)
    with pytest.raises(LoadError, match="cannot be installed.*`libraries: server`"):
        spawn(source, env=NO_INDEX, **args)
    assert spawn(source, env=NO_INDEX, libraries="server", **args)([[2]]).json == close_to([4.0])


def test_an_index_that_answers_503_fails_the_load(spawn, tmp_path):
    with indexes.serving(tmp_path / "none", status=503) as url:
        env = {"PIP_INDEX_URL": url, "PIP_CONFIG_FILE": "/dev/null", "PIP_RETRIES": "0"}
        with pytest.raises(LoadError, match="out of reach.*`rehost check --load`"):
            spawn(marked_as("1.3.2", tmp_path), env=env)


def test_a_script_that_fails_on_its_files_release_is_not_moved_to_the_servers(spawn, tmp_path):
    source = marked_as("1.2.1", tmp_path, "from sklearn.frozen import FrozenEstimator" + SCRIPT)
    with pytest.raises(LoadError, match="sklearn.frozen"):
        spawn(source, env=releases.PIP)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_forest_inside_a_zip_is_refused_until_its_release_is_named(spawn, tmp_path, is_lazy):
    expected = releases.save("sagemaker-scikit-learn:1.2-1", tmp_path)
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.write(tmp_path / "boosted/model.joblib", "m")
    code = f"""
import io, warnings, zipfile, joblib
warnings.simplefilter("ignore")
def read(d): return joblib.load(io.BytesIO(zipfile.ZipFile(d + "/bundle.data").read("m")))
def model_fn(d):
    try: return d if {is_lazy} else read(d)
    except Exception: return None
def predict_fn(rows, m): return (read(m) if {is_lazy} else m).predict(rows)
"""
    source = write(tmp_path / "m", {"inference.py": code, "bundle.data": packed.getvalue()})
    advice = "`requirements: [auto, scikit-learn==1.2.1]`"
    if is_lazy:
        refused = spawn(source)(expected["rows"])
        assert (refused.status, advice in refused.text) == (500, True)
    else:
        with pytest.raises(LoadError, match=re.escape(advice)):
            spawn(source)
        model = spawn(source, env=releases.PIP, requirements=["scikit-learn==1.2.1"])
        assert model(expected["rows"]).json == close_to(expected["boosted"])


def test_files_of_two_releases_that_are_both_read_need_a_pin(tmp_path):
    encoder = (marked_as("1.0.2", tmp_path / "other") / "model.joblib").read_bytes()
    source = marked_as("1.2.1", tmp_path / "m", SCRIPT + "OTHER = 'encoder.pkl'")
    write(source, {"encoder.pkl": encoder})
    with pytest.raises(LoadError, match="encoder.pkl by 1.0.2 and model.joblib by 1.2.1"):
        planned(source)
    assert not planned(source, requirements=["scikit-learn==1.2.1"]).plan.libraries.checks_release


def test_a_pin_comes_before_marks_and_a_range_does_not(tmp_path):
    source = marked_as("1.0.2", tmp_path)
    for line in ("scikit-learn>=1", "scikit-learn", "scikit-learn==1.*"):
        assert wanted.of(planned(source, requirements=[line])).constraints == (
            "scikit-learn==1.0.2",
        )
    pinned = wanted.of(planned(source, requirements=["scikit-learn==1.2.1"]))
    assert (pinned.constraints, "numpy<2" in pinned.preinstalled_limits) == ((), True)


def test_auto_in_a_list_keeps_the_archives_other_pins(tmp_path):
    source = write(
        marked_as("1.2.1", tmp_path), {"code/requirements.txt": "six==1.0\nscikit_learn==0.21.3"}
    )
    with pytest.raises(LoadError, match="pin scikit-learn 0.21.3.*auto, scikit-learn==0.22"):
        planned(source)
    lines = wanted.of(planned(source, requirements=["auto", "scikit-learn==0.22.1"])).requirements
    assert lines == ("scikit-learn==0.22.1", "six==1.0")


@pytest.mark.parametrize("text", ['scikit-learn==1.2.2 ; python_version >= "3.8"', "-c limits.txt"])
def test_a_pin_with_a_marker_or_among_constraints_comes_before_marks(tmp_path, text):
    files = {"code/requirements.txt": text, "code/limits.txt": "scikit-learn==1.2.2"}
    model = planned(write(marked_as("1.2.1", tmp_path), files))
    assert wanted.of(model).constraints == ("scikit-learn==1.2.2",)


def test_a_file_is_named_only_by_its_whole_name(tmp_path):
    final = (marked_as("1.0.2", tmp_path / "other") / "model.joblib").read_bytes()
    source = marked_as("1.2.1", tmp_path / "m", SCRIPT.replace("model.j", "final_model.j"))
    model = planned(write(source, {"final_model.joblib": final}))
    assert model.plan.libraries.releases == {"scikit-learn": "1.0.2"}


def test_a_variable_in_a_requirement_is_part_of_the_environment(tmp_path):
    model = planned(marked_as("1.2.1", tmp_path), requirements=["a>=${LEAST}"], env={"LEAST": "2"})
    assert wanted.of(model).requirements == ("a>=2",)


def test_a_pin_on_what_ray_imports_is_applied_or_fails(spawn, tmp_path):
    wheel(tmp_path / "wheels", "pydantic", "1.10.13")
    env = NO_INDEX | {"PIP_FIND_LINKS": str(tmp_path / "wheels")}
    code = "import pydantic\ndef model_fn(d): pass\ndef transform_fn(m, b, c, a): return [pydantic.VERSION]"
    source = write(tmp_path / "m", {"inference.py": code})
    assert spawn(source, env=env, requirements=["pydantic==1.10.13"])("1").json == ["1.10.13"]
    with pytest.raises(LoadError, match="pydantic==1.10.14 cannot be installed"):
        spawn(source, env=env, requirements=["pydantic==1.10.14"])


def test_an_image_gives_its_python_and_all_that_it_held(spawn, tmp_path):
    wheel(tmp_path / "m/wheels", "dial", "0.1")
    code = """
import importlib, sys
def model_fn(d): pass
def transform_fn(m, body, c, a):
    get = importlib.import_module
    frame = get("pandas").DataFrame({"a": [None, 2.0]})
    frame["a"].fillna(1, inplace=True)
    versions = [get(name).__version__.partition("+")[0] for name in ("torch", "torchvision", "cv2")]
    return [sys.version[:3], *versions, frame["a"].tolist(), get("dial").VERSION]
"""
    files = {"inference.py": code, "requirements.txt": "pandas\nwheels/dial-0.1-py3-none-any.whl"}
    model = spawn(write(tmp_path / "m", files), image=releases.PYTORCH, env=releases.PIP)
    assert model("1").json == ["3.9", "1.13.1", "0.14.1", "4.10.0", [1, 2], "0.1"]
    assert model.description["libraries"]["pandas"] == "2.2.2"


def test_what_a_library_imports_for_the_script_is_there(spawn, tmp_path):
    code = """
from transformers import utils
def model_fn(d): pass
def transform_fn(m, b, c, a): return [utils.is_accelerate_available(), utils.is_sentencepiece_available()]
"""
    source = write(tmp_path, {"inference.py": code})
    model = spawn(source, image=releases.HUGGING_FACE, env=releases.PIP)
    assert (model("1").json, model.description["libraries"]["transformers"]) == (
        [True, True],
        "4.26.0",
    )


def test_without_an_image_no_package_is_guessed_from_the_script(spawn, tmp_path):
    wheel(tmp_path / "wheels", "soundfile", "1.0")
    env = NO_INDEX | {"PIP_FIND_LINKS": str(tmp_path / "wheels")}
    code = "import soundfile\ndef model_fn(d): pass\ndef transform_fn(m, b, c, a): return [soundfile.VERSION]"
    source = write(tmp_path / "m", {"inference.py": code})
    with pytest.raises(LoadError, match="auto, soundfile.*`image`"):
        spawn(source, env=env)
    assert spawn(source, env=env, requirements=["soundfile"])("1").json == ["1.0"]


def test_a_setup_py_beside_a_scikit_learn_script_is_installed(spawn, tmp_path):
    wheel(tmp_path / "wheels", "needed", "1.0")
    files = {
        "setup.py": "import setuptools\nsetuptools.setup(name='own', version='1', py_modules=[], install_requires=['needed'])",
        "inference.py": "import needed, sklearn\ndef model_fn(d): pass\ndef transform_fn(m, b, c, a): return needed.VERSION",
    }
    env = releases.PIP | {"PIP_FIND_LINKS": str(tmp_path / "wheels")}
    assert spawn(write(tmp_path / "m", files), env=env)("1").text == "1.0"


@pytest.mark.parametrize(
    ("files", "family"),
    [
        ({"bento.yaml": "", "a/1/saved_model.pb": ""}, "BentoML"),
        ({"model_algo_1-symbol.json": "{}", "model_algo_1-0000.params": ""}, "built-in"),
        ({"model-settings.json": "{}", "model.joblib": ""}, "MLServer"),
    ],
)  # fmt: skip
def test_another_family_is_refused_by_name_unless_a_script_serves_it(tmp_path, files, family):
    with pytest.raises(LoadError, match=f"{family}.*which rehost does not serve"):
        planned(write(tmp_path, files))
    code = "def model_fn(d): pass\ndef transform_fn(m, b, c, a): return b"
    assert planned(write(tmp_path, {"code/inference.py": code})).plan.recipe.script
