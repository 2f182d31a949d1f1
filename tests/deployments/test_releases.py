"""Models that old releases saved answer over HTTP as those releases do."""

import re

import pytest
from support import CSV, REPOSITORY, close_to, cortex, releases, write
from support.cluster import model

pytestmark = pytest.mark.ray

SCRIPT = """
import joblib, pandas
def model_fn(d): return joblib.load(d + "/model.joblib")
def predict_fn(rows, model): return getattr(model, "predict_proba", model.predict)(pandas.DataFrame(rows).values)
"""


def flat(values):
    return [each for row in values for each in (row if isinstance(row, list) else [row])]


@pytest.mark.parametrize(
    "image",
    [
        pytest.param(each, marks=[] if each.endswith(":1.2-1") else pytest.mark.long)
        for each in releases.IMAGES
    ],
)
def test_with_the_image_and_from_the_files_alone(cluster, tmp_path, image):
    expected = releases.save(image, tmp_path)
    body = "\n".join(",".join(map(str, row)) for row in expected.pop("rows")).replace("nan", "")
    library, version = releases.IMAGES[image][1].split()[0].split("==")
    for name in expected if library == "scikit-learn" else ():
        write(tmp_path / name, {"code/inference.py": SCRIPT})
    # Each format from its marks alone, and the first with the image too.
    first, prefix = next(iter(expected)), image[-6:].replace(".", "").replace(":", "")
    served = {f"{prefix}-{name}": (name, {}) for name in expected} | {
        f"{prefix}-image": (first, {"image": image})
    }
    models = [
        model(key, tmp_path / name, env=releases.PIP, **args)
        for key, (name, args) in served.items()
    ]
    with cluster.serving(*models):
        for key, (name, args) in served.items():
            answer = cluster.invoke(key, body, {"Content-Type": CSV})
            assert answer.status == 200, (key, answer.body)
            found = list(map(float, re.findall(r"-?\d[\d.e+-]*", answer.text)))
            assert found == close_to(flat(expected[name]), 1e-6), key
            described = cluster.model(key)
            assert described["libraries"][library].split(".")[:2] == version.split(".")[:2]
            assert (image if args else "was saved by") in described["librariesReason"]


def test_tensorflow_an_application_and_a_program_in_one_server(cluster, tmp_path):
    cortex.saved_model(tmp_path / "tf/1")
    app = "import flask\napp = flask.Flask('a')\napp.get('/ping')(lambda: '')\n"
    app += "app.post('/invocations', endpoint='i')(lambda: flask.request.json[::-1])"
    with cluster.serving(
        model("tf", tmp_path / "tf"),
        model("flask", write(tmp_path / "web", {"main.py": app}), app="main:app"),
        model("program", REPOSITORY / "tests/support/program", command=["./serve"]),
    ):
        assert cluster.invoke("tf", "1\n2", {"Content-Type": CSV}).json == {"predictions": [2, 4]}
        assert cluster.invoke("flask", [1, 2]).json == [2, 1]
        assert cluster.invoke("program", {"stream": True}).text == "ab"
        assert cluster.invoke("program", {"exit": 1}).status == 502
        cluster.until("program", "ready", workerRestarts=1)
        assert cluster.invoke("program", {"status": 418}).status == 418
