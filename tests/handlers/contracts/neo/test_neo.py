import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rehost.configs import LoadError
from support import CSV, JSON, close_to, image_bytes, neo, parsed, tar, write
from support.local import request

SCRIPT = """
    import numpy as np
    def neo_preprocess(payload, content_type):
        if payload == "refuse":
            raise RuntimeError("ClientError: not today")
        if payload == "open":
            open("absent")
        if isinstance(payload, dict):
            return {k: np.array(v, "int32" if isinstance(v[0], int) else "float32") for k, v in payload.items()}
        return np.array(payload)
    def neo_postprocess(result):
        return {type(result).__name__: result}, "application/json"
"""


def test_a_script_from_each_place_gives_numpys_answer(load, tmp_path, s3):
    reference = neo.classifier(tmp_path / "model", (1, 4))
    s3.upload_file(
        str(tar(tmp_path / "s.tar.gz", {"deep/down/train.py": SCRIPT})), "models", "neo.tar.gz"
    )
    expected = close_to({"ndarray": [reference([1, 2, 3, 4])]})
    for args in (
        {"env": {"SAGEMAKER_SUBMIT_DIRECTORY": "s3://models/neo.tar.gz"}},
        {"script": str(tmp_path / "s.tar.gz")},
    ):
        assert load(tmp_path / "model", **args)([1, 2, 3, 4]).json == expected
    model = load(write(tmp_path / "model", {"code/any.py": SCRIPT}))
    assert (model.description["contract"], model([[1, 2], [3, 4]]).json) == ("neo", expected)


def test_no_caller_can_leave_anything_for_the_next(load, tmp_path):
    reference = neo.classifier(tmp_path, (1, 4))
    model = load(write(tmp_path, {"code/s.py": SCRIPT}))
    for body, message in [
        ({"data": [1.0] * 4, "weight": [0.0] * 12}, "unknown ['weight']"),
        ({}, "missing ['data']"),
        ([1, 2, 3], "shape [3]; the model takes [1, 4]"),
        ('"refuse"', "ClientError: not today"),
        ('"open"', "FileNotFoundError"),
        ({"data": []}, "IndexError"),
    ]:
        answer = model(body)
        assert (answer.status, message in answer.text) == (400, True), answer.text
    assert model([1, 2, 3, 4], content_type=None).status == 400
    assert model([1, 2, 3, 4]).json == close_to({"ndarray": [reference([1, 2, 3, 4])]})


def test_several_inputs_of_mixed_dtypes_and_several_outputs(load, tmp_path):
    model = load(write(neo.mixer(tmp_path), {"code/s.py": SCRIPT}))
    good = {"x": [1.5, 2.0], "count": [2, 3], "z": [10.0, 20.0]}
    assert model(good).json == {"list": [[13.5, 25], [3, 6]]}
    assert "takes int32" in model(good | {"count": [2.0, 3.0]}).text
    assert "needs a dict" in model([1, 2]).text


def test_raw_body_passes_bytes(load, tmp_path):
    neo.classifier(tmp_path, (1, 4))
    code = SCRIPT.replace("np.array(payload)", "np.array(list(payload))")
    assert (
        load(write(tmp_path, {"code/s.py": code}), raw_body=True)(b"\1\2\3\4", JSON).status == 200
    )


def test_the_image_classifier_resizes_to_height_and_width(load, tmp_path):
    reference = neo.classifier(tmp_path, (1, 3, 4, 8), scale=1e-3)
    model = load(
        write(tmp_path, {"model-shapes.json": '[{"name": "data", "shape": [32, 3, 4, 8]}]'})
    )
    image = Image.fromarray(np.random.default_rng(1).integers(0, 255, (20, 30, 3), np.uint8))
    expected = reference(np.asarray(image.resize((8, 4)), np.float32).transpose(2, 0, 1))
    assert model(image_bytes(image), "application/x-image").json == close_to(expected)
    assert (model(b"junk", "image/png").status, model(image_bytes(image), "image/gif").status) == (
        400,
        400,
    )


@pytest.mark.parametrize(
    ("body", "kind", "scores"),
    [
        ("1,2,3\n4,5,6", "text/csv; charset=utf-8", [14, 32]),
        ("\ufeff1;2;3\r\n\r\n", CSV, [14]),
        ("1 2  3", CSV, [14]),
        ("1,,nan", CSV, [501]),
        ("0,1,1\n1,-0.0,1e-60", CSV, [5, 1]),
        ("\t1\t1", CSV, [105]),
        ("\t1", CSV, [402]),
        ("0:0 1:1 2:1", "text/libsvm", [5]),
        ("1\n2", CSV, [501, 502]),
        ("0 0:1 2:1 2:2\n1\n", "text/libsvm", [210, 600]),
    ],
)
def test_trees(load, tmp_path, body, kind, scores):
    answer = load(neo.trees(tmp_path))(body, kind)
    assert (answer.text, answer.content_type) == (",".join(f"{s:.18e}" for s in scores) + "\n", CSV)


def test_a_scripts_zeros_are_values_unless_the_model_was_compiled_as_sparse(load, tmp_path):
    folder = write(neo.trees(tmp_path), {"code/s.py": SCRIPT})
    assert load(folder)([[0, 1, 1]]).json == {"ndarray": [[5]]}
    write(folder, {"compiled.meta": json.dumps({"Model": {"SparseInput": "1"}})})
    assert load(folder)([[0, 1, 1]]).json == {"ndarray": [[105]]}


def test_a_classifier_without_its_weights_fails_to_load(load, tmp_path):
    inputs = {"data": ("float32", (1, 1, 2, 2)), "weight": ("float32", (3, 4))}
    neo.graph(tmp_path, "dense_softmax", inputs, {}, [(1, 3)])
    with pytest.raises(LoadError, match="weight.*lacks"):
        load(write(tmp_path, {"model-shapes.json": '[{"name": "data", "shape": [1, 1, 2, 2]}]'}))


def test_tree_requests_are_joined_and_a_bad_one_fails_alone(load, tmp_path, monkeypatch):
    model = load(neo.trees(tmp_path, groups=2))
    calls, run = [], model.handler._model.run
    monkeypatch.setattr(
        model.handler._model, "run", lambda rows: calls.append(len(rows)) or run(rows)
    )
    bodies = ["1,2,3", "1,2,3,4", "4,5,6\n7,8,9", "a,b,c", "1,2\n3"]
    answers = model.together([request(body, CSV) for body in bodies])
    assert [answer.status for answer in answers] == [200, 400, 200, 400, 400]
    assert [parsed(answers[i].body, CSV) for i in (0, 2)] == [[[1, 2]], [[4, 5], [7, 8]]]
    assert calls == [3, 1]
    assert "no separator at the end" in model("1,2,3,", CSV).text


def test_a_bundled_runtime_wins(load, tmp_path):
    shutil.copy(Path(sys.prefix, "dlr/libdlr.so"), neo.trees(tmp_path))
    assert load(tmp_path)("1,1,1", CSV).status == 200
    assert str(Path("libdlr.so").resolve()) in Path("/proc/self/maps").read_text()


def damage(folder, name, change):
    (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda f: damage(f, "compiled.so", lambda b: b[:18] + b"\xb7\0" + b[20:]),
            "compiled for aarch64",
        ),
        (lambda f: write(f, {"labels.json": "[]"}), "compiled_model.json, labels.json"),
        (lambda f: (f / "compiled.params").unlink(), "exactly one .params"),
        (
            lambda f: damage(
                f, "compiled_model.json", lambda b: b.replace(b"[1, 0, 0]", b"[9, 0, 0]")
            ),
            "node 9",
        ),
        (
            lambda f: damage(
                f, "compiled_model.json", lambda b: b.replace(b"dense_softmax", b"absent")
            ),
            "absent",
        ),
        (
            lambda f: write(
                f, {"compiled.meta": json.dumps({"Requirements": {"TargetDeviceType": "gpu"}})}
            ),
            "gpus: 1",
        ),
        (
            lambda f: write(f, {"code/s.py": "def neo_preprocess(p, c): pass"}),
            "must define neo_postprocess",
        ),
        (lambda f: write(f, {"code/s.py": "import neomx"}), "later images"),
        (lambda f: write(f, {"code/t.py": SCRIPT}), "SAGEMAKER_PROGRAM"),
        (lambda f: shutil.rmtree(f / "code"), "model-shapes.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_archive_fails_at_load_with_the_reason(load, tmp_path, spoil, message):
    neo.classifier(tmp_path, (1, 4))
    spoil(write(tmp_path, {"code/s.py": SCRIPT}))
    with pytest.raises(LoadError, match=message):
        load(tmp_path)


def test_an_assigned_gpu_is_what_the_runtime_is_asked_for(load, tmp_path):
    neo.classifier(tmp_path, (1, 4))
    with pytest.raises(LoadError, match="(?i)DLR cannot load.*(gpu|cuda)"):
        load(write(tmp_path, {"code/s.py": SCRIPT}), on_gpu=True)


def test_dlr_never_reports_home(tmp_path):
    """In a new process, where a tripwire sees and stops every look-up and connection."""
    neo.classifier(tmp_path, (1, 4))
    write(
        tmp_path,
        {
            "code/s.py": "    from dlr.counter.phone_home import PhoneHome; PhoneHome.disable_feature()"
            + SCRIPT
        },
    )
    program = f"""
import sys
def tripwire(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        print("NETWORK", arguments)
        raise OSError
sys.addaudithook(tripwire)
from support import local
with local.loaded({str(tmp_path)!r}) as model:
    print(model([1, 2, 3, 4]).status, hasattr(sys.modules["dlr.counter.phone_home"], "requests"))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[3], text=True
    )
    assert output == "200 False\n"
