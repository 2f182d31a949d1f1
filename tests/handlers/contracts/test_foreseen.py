"""`rehost check` reports what cannot load, and the way out that it names works."""

import io
import json
import re

import pytest
import torch
from rehost.cli.check import findings
from rehost.configs import LoadError
from support import REPOSITORY, write

INPUTS = REPOSITORY / "tests/inputs"
MODEL = "def model_fn(d): pass\n"
FLASK = (INPUTS / "flask_neighbour/inference.py").read_text()
BASE = "from ts.torch_handler.base_handler import BaseHandler\nclass Mine(BaseHandler): pass\n"


def problems(source, **args):
    (found,) = findings.examine_named([("test", {"source": str(source), **args})])
    return " ".join(found.problems)


def mar(handler, files=None, **described):
    manifest = json.dumps({"model": {"handler": "h.py", **described}})
    return {"MAR-INF/MANIFEST.json": manifest, "h.py": handler, **(files or {})}


def weights():
    torch.save({}, out := io.BytesIO())
    return out.getvalue()


def test_weights_alone_need_a_script(load, tmp_path):
    assert re.search("not a TorchScript.*`script`", problems(INPUTS / "state_dict_only"))
    code = "import torch\ndef model_fn(d):\n  saved = torch.load(d + '/model.pth')\n  return lambda rows: len(saved)"
    script = write(tmp_path, {"mine.py": code}) / "mine.py"
    assert load(INPUTS / "state_dict_only", script=str(script))([1]).json == 2


def test_the_application_in_the_usual_file_is_named(spawn):
    (app,) = re.findall("`app: (.*?)`", problems(INPUTS / "flask_neighbour"))
    assert (app, spawn(INPUTS / "flask_neighbour", app=app)("1").text) == ("inference:app", "right")


@pytest.mark.parametrize(
    ("files", "apps"),
    [
        ({"a.py": FLASK, "b.py": FLASK}, ["a:app", "b:app"]),
        ({"a.py": FLASK, "b.py": FLASK, "wsgi.py": "import b as mine\napp = mine.app"}, ["b:app"]),
        ({"a.py": FLASK, "b.py": FLASK, "serve": "#!/bin/sh\ngunicorn b:app"}, ["b:app"]),
        ({"a.py": "def make(x): return Flask('/invocations')\napi = make(1)"}, ["a:api"]),
    ],
)
def test_equally_likely_applications_are_listed(tmp_path, files, apps):
    assert re.findall("`app: (.*?)`", problems(write(tmp_path, files))) == apps


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"inference.py": MODEL + "def predict_fn(data): pass"}, r"must take \(data, model\)"),
        ({"inference.py": "import sklearn\ndef model_fn(): pass"}, r"must take \(model_dir\)"),
        ({"inference.py": "import torch\ndef model_fn(a, b, c): pass"}, "cannot be called"),
        ({"inference.py": MODEL + "def predict_fn(a, b, *, c, d): pass"}, "cannot be called"),
        ({"inference.py": MODEL + "async def predict_fn(a, b): pass"}, "without `async`"),
        ({"inference.py": "from sagemaker_containers.record_pb2 import Record"}, "support sagemaker_containers.record_pb2"),
        ({"inference.py": "from sagemaker_inference.parameters import BASE_PATH_ENV"}, "support sagemaker_inference.parameters"),
        ({"model.pt": b"not a zip"}, "not a TorchScript"),
        (mar("def run(data, context): pass"), "must define the function handle"),
        (mar("class A:\n  def run(self): pass"), "it has 0"),
        (mar("class A:\n  def handle(self): pass\nclass B:\n  def handle(self): pass"), "it has 2"),
        (mar("def handle(data, context): pass") | {"MAR-INF/MANIFEST.json": '{"model": {"handler": "h:run"}}'}, "function run"),
        (mar(BASE, serializedFile="gone.pt"), "serializedFile gone.pt"),
        (mar(BASE, modelFile="gone.py"), "modelFile gone.py"),
        (mar(BASE), "without weights"),
        (mar(BASE, {"w.pt": weights()}, serializedFile="w.pt"), "`modelFile` must define"),
        (mar("def handle(data, context): pass", requirementsFile="gone.txt"), "gone.txt"),
    ],
)  # fmt: skip
def test_what_cannot_load_is_a_problem(load, tmp_path, files, reason):
    assert re.search(reason, problems(write(tmp_path, files)))
    with pytest.raises(LoadError):
        load(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"inference.py": "from sagemaker_containers import training_env\n" + MODEL + "def predict_fn(a, b): return 1"},
        {"inference.py": MODEL + "def predict_fn(*given, **named): return 1"},
        {"inference.py": MODEL + "def predict_fn(a, b, size=1, *, context): return 1"},
        {"inference.py": MODEL + "@lambda f: lambda a, b: f()\ndef predict_fn(): return 1"},
        {"inference.py": MODEL + "def predict_fn(): pass\npredict_fn = lambda a, b: 1"},
        {"inference.py": MODEL + "def predict_fn(): pass\ndef predict_fn(a, b): return 1"},
        mar("class A:\n  def handle(self, d, c): return [1]\nclass B(A): pass\nhandle = B().handle"),
        mar("from base import Base\nclass A(Base): pass", {"base.py": "class Base:\n  def handle(self, d, c): return [1]"}),
        mar(BASE.replace("pass", "\n  def initialize(self, c): pass\n  def handle(self, d, c): return [1]"), serializedFile="gone.pt"),
    ],
)  # fmt: skip
def test_there_is_no_false_alarm(load, tmp_path, files):
    assert load(write(tmp_path, files))("1").json == 1  # `load` also requires that check passes.


@pytest.mark.parametrize(
    ("code", "app", "reason"),
    [(FLASK, "a:api", "does not define"), (FLASK + "app.run()", "a:app", "__main__")],
)
def test_an_application_that_cannot_be_imported_is_a_problem(tmp_path, code, app, reason):
    assert reason in problems(write(tmp_path, {"a.py": code}), app=app)
