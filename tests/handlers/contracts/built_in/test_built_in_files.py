"""Which archives and images are served, and which are refused before a worker starts."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.configs import LoadError
from rehost.configs.errors import Unsupported
from rehost.handlers.contracts.built_in import ALGORITHMS, saved
from support import ASSETS, CSV, built_in, npy, tar, write
from support.local import planned

SCRIPT = """
import os
def model_fn(folder): return os.path.getsize(f"{folder}/model_algo-1")
def transform_fn(size, body, kind, accept): return "mine"
"""
POINTS = [[0], [1]], [0, 1]


def test_the_files_alone_tell_the_algorithm_and_another_image_is_refused(kind):
    assert planned(kind.folder).plan.contract == "built-in"
    assert saved.read(kind.folder).algorithm == kind.call.description["algorithm"] == kind.algorithm
    other = next(each for each in ALGORITHMS if each != kind.algorithm)
    with pytest.raises(LoadError, match=f"image is {other}.*`image: {kind.algorithm}:1`"):
        planned(kind.folder, image=f"{other}:latest")


def test_every_first_party_algorithm_of_the_sdk_is_served_or_refused_by_name(models):
    (configs,) = ASSETS.glob("sdk2/lib/*/site-packages/sagemaker/image_uri_config")
    served, refused = {}, set()
    for path in configs.glob("*.json"):
        version = json.loads(path.read_text()).get("versions", {}).get("1", {})
        if version.get("repository") == path.stem != "xgboost":
            region, account = max(version["registries"].items())
            image = f"{account}.dkr.ecr.{region}.amazonaws.com/{path.stem}:1"
            folder = next((m for m in models.values() if m.algorithm == path.stem), models["pca"])
            try:
                served[path.stem] = planned(folder.folder, image=image).plan.contract
            except Unsupported as error:
                assert f"{path.stem}:1" in str(error) and "`script`" in str(error)
                refused.add(path.stem)
    assert served == dict.fromkeys(ALGORITHMS, "built-in")
    assert {"blazingtext", "image-classification", "ntm", "randomcutforest"} <= refused


def test_an_archive_as_people_pack_it(load, tmp_path):
    content = (built_in.small(tmp_path / "m") / "model_algo-1").read_bytes()
    files = {"out/model_algo-1": content, "out/model_algo-2": content, "out/._model_algo-3": "x"}
    files |= {"out/mx-mod-symbol.json": "{}", "out/mx-mod-0000.params": "", "out/state_1a": ""}
    assert load(tar(tmp_path / "model.tar.gz", files))("1,2", CSV, CSV).text == "5.5\n"


def test_a_script_beside_the_model_runs_unless_the_image_is_the_algorithms(load, tmp_path):
    folder = write(built_in.small(tmp_path / "m"), {"code/inference.py": SCRIPT})
    assert load(folder)("1,2", CSV).text == "mine"
    assert load(folder, image="linear-learner:1")("1,2", CSV, CSV).text == "5.5\n"
    assert "inference.py is not used" in planned(folder, image="linear-learner:1").plan.warnings[0]
    outside = str(shutil.move(folder / "code", tmp_path))
    assert load(folder, script=outside)("1,2", CSV).text == "mine"
    with pytest.raises(LoadError, match="runs no script"):
        planned(folder, script=outside, image="linear-learner:1")
    with pytest.raises(LoadError, match=r"Hooks are defined in serve\.py"):
        planned(write(folder, {"serve.py": SCRIPT}))


def without(name, folder):
    (folder / name).unlink()
    return folder


def fm_zip(folder, weights, **settings):
    files = {"meta.json": {"training_parameters": settings}}
    return built_in.zipped(folder, "params", weights, files)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda f: built_in.linear(f, [[1]], [0], "binary_classifier", loss_type="hinge_loss"), "hinge_loss"),
        (lambda f: built_in.linear(f, [[1, 2]], [0, 0]), "regressor cannot have 2 outputs"),
        (lambda f: built_in.linear(f, [[1]], [0, 0]), "fc0_bias has the shape"),
        (lambda f: built_in.knn(f, *POINTS, 1, normalize=True), "COSINE"),
        (lambda f: built_in.knn(f, *POINTS, 1, dimension_reduction={"type": "sign"}), "reduction sign"),
        (lambda f: built_in.knn(f, *POINTS, 1, index=b"IxFI"), "IxFI"),
        (lambda f: built_in.knn(f, *POINTS, 1, index=b"IwFl"), "IwFl"),
        (lambda f: built_in.knn(f, *POINTS, 3), "k = 3 and 2 points"),
        (lambda f: without("model_algo-1-labels.npy", built_in.knn(f, *POINTS, 1)), "labels.npy is missing"),
        (lambda f: without("model_algo-1.json", built_in.knn(f, *POINTS, 1)), "1.json is missing"),
        (lambda f: fm_zip(f, {"Linear_Plus_Bias_weight": [1]}, num_factors="1"), "Linear_Plus_Bias"),
        (lambda f: fm_zip(f, {"projection_weight": [1]}, num_topics="1"), "NTM"),
        (lambda f: built_in.arrays(f, [[1], [[1]]]), "LDA"),
        (lambda f: write(f, {"model_algo-1": b"\x08\x01"}), "Random Cut Forest"),
        (lambda f: write(built_in.small(f), {"model_algo-2": "x"}), "differs from model_algo-2"),
    ],
)  # fmt: skip
def test_what_cannot_be_served_is_refused_in_planning(tmp_path, save, cause):
    with pytest.raises(LoadError, match=cause):
        planned(save(tmp_path))


def test_settings_that_cannot_be_honoured(tmp_path):
    folder = built_in.knn(tmp_path / "m", *POINTS, 1)
    for name in ("SAGEMAKER_INFERENCE_OUTPUT", "REHOST_KNN_TIES", "REHOST_KNN_DISTANCES"):
        with pytest.raises(LoadError, match=name):
            planned(folder, env={name: "other"})
    with pytest.raises(LoadError, match="no model_algo-1"):
        planned(write(tmp_path / "empty", {"model.bin": ""}), image="knn:1")


def test_unusable_values_fail_the_load(load, tmp_path):
    with pytest.raises(LoadError, match="NaN"):
        load(built_in.kmeans(tmp_path / "k", [[np.nan]]))
    folder = built_in.knn(tmp_path / "n", *POINTS, 1)
    with pytest.raises(LoadError, match="each of 2 points"):
        load(write(folder, {"model_algo-1-labels.npy": npy([1.0])}))


def test_check_says_what_is_weakly_checked_and_what_will_be_refused(models, load, tmp_path):
    warned = {name: planned(each.folder).plan.warnings for name, each in models.items()}
    assert {name: len(each) for name, each in warned.items() if each} == {
        "factorization-machines binary": 1,
        "knn classifier": 3,
        "knn regressor": 2,
    }
    folder = built_in.linear(tmp_path, [[2]], [1], loss_type="huber_loss")
    assert "follow AWS's manual" in planned(folder).plan.warnings[0]
    assert load(folder)("3", CSV, CSV).text == "7.0\n"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@given(data=st.data())
def test_a_damaged_file_is_read_or_refused(models, scratch, data):
    name = data.draw(st.sampled_from(list(models)))
    folder = shutil.copytree(models[name].folder, scratch / name, dirs_exist_ok=True)
    content = bytearray((folder / "model_algo-1").read_bytes())
    cut = content[: data.draw(st.integers(0, len(content) - 1))]
    with pytest.raises(LoadError):
        saved.read(write(folder, {"model_algo-1": bytes(cut)}))
    content[data.draw(st.integers(0, 130))] = data.draw(st.sampled_from([0, 1, 127, 255]))
    with suppress(LoadError):
        saved.read(write(folder, {"model_algo-1": bytes(content)}))
