"""Models are found wherever scripts keep them."""

import pytest
from rehost.configs import LoadError
from rehost.handlers.acceleration import search
from rehost.handlers.acceleration.encoders import packed_forward
from support import SENTIMENT, close_to, cortex, tiny, write
from support.local import request
from support.models import texts

IMPORTS = "import json, torch, transformers as t, sentence_transformers as s\n"
OWN = """
class Own(torch.nn.Module):
    def __init__(self, d):
        super().__init__()
        self.body, self.words = t.AutoModel.from_pretrained(d), t.AutoTokenizer.from_pretrained(d)
    @torch.no_grad()
    def forward(self, text):
        return self.body(**self.words(text, return_tensors="pt"))[0].mean(1).tolist()
"""
SCRIPTS = {
    "SentenceTransformer": """
def model_fn(d): return s.SentenceTransformer(d)
def predict_fn(data, model): return model.encode(data["inputs"])
""",
    "CrossEncoder": """
def model_fn(d): return s.CrossEncoder(d)
def predict_fn(data, model): return model.predict([["a query", data["inputs"]]])
""",
    "a module in a wrapper": OWN
    + """
class Wrapper:
    lazy = property(lambda self: 1 / 0)
    def __init__(self, d): self.parts, self.me = [Own(d).eval()], self
def model_fn(d): return Wrapper(d)
def predict_fn(data, model): return model.parts[0](data["inputs"])
""",
    "a global": OWN
    + """
MODEL = Own(".").eval()
def model_fn(d): return None
def predict_fn(data, model): return MODEL(data["inputs"])
""",
}


@pytest.fixture
def passes(monkeypatch):
    seen, real = [], packed_forward._PackedForward._run
    monkeypatch.setattr(
        packed_forward._PackedForward,
        "_run",
        lambda s, calls: seen.append(len(calls)) or real(s, calls),
    )
    return seen


@pytest.mark.parametrize("name", SCRIPTS)
def test_in_a_script(load, tmp_path, passes, name):
    head = "AutoModelForSequenceClassification" if name == "CrossEncoder" else "AutoModel"
    write(tiny.encoder(tmp_path, "bert", head), {"code/inference.py": IMPORTS + SCRIPTS[name]})
    requests = [request({"inputs": text}) for text in texts(2, 9, 5)]
    expected = [each.json for each in load(tmp_path, accelerate=False).together(requests)]
    for merge, wanted in ((False, [1, 1, 1]), (True, [3])):
        model = load(tmp_path, batch={"merge": merge})
        passes.clear()
        assert [each.json for each in model.together(requests)] == close_to(expected)
        assert passes == wanted


def test_in_a_torchserve_handler_and_a_cortex_predictor(load, tmp_path, passes):
    folder = tiny.encoder(tmp_path / "bert", "bert", "AutoModel")
    start = f"import os\n{IMPORTS}{OWN}def made(): return Own(os.environ['WEIGHTS']).eval()\n"
    handler = """
class Service: model = None
_service = Service()
def handle(data, context):
    _service.model = _service.model or made()
    return data and [_service.model(data[0]["body"]["inputs"])]
"""
    predictor = """
class PythonPredictor:
    def __init__(self, config): self.model = made()
    def predict(self, payload): return self.model(payload["inputs"])
"""
    project = cortex.project(tmp_path / "cortex", [cortex.predictor()])
    answers = []
    for source, name, code in [
        (tmp_path / "mms", "handler.py", handler),
        (project, "p.py", predictor),
    ]:
        model = load(write(source, {name: start + code}), env={"WEIGHTS": str(folder)})
        passes.clear()
        answers.append(model({"inputs": "a film"}).json)
        assert passes == [1]
    assert answers[0] == close_to(answers[1])


def test_a_wrapper_under_the_default_hooks_is_not_batched_unasked(script):
    code = """
from sklearn.linear_model import LinearRegression
class Wrapper:
    def __init__(self): self.inner = LinearRegression().fit([[0, 0], [1, 1]], [0, 2])
    def predict(self, rows):
        self.rows = rows
        return self.inner.predict(rows) + self.rows[0, 0]
def model_fn(d): return Wrapper()
"""
    model = script(code)
    assert "Wrapper may rely on running alone" in model.description["batching"]
    answers = model.together([request([[n, n]]) for n in (1, 2)])
    assert [each.json for each in answers] == close_to([[3.0], [6.0]])


def test_data_and_cycles_end_the_walk():
    cycle, seen = [], []
    cycle += [cycle, [[n] for n in range(10**5)]]
    search.walk([cycle], seen.append)
    assert len(seen) == 2


def test_precision(load, script):
    body = {"inputs": texts(5, 30)}
    exact = load(SENTIMENT)(body).json
    model = load(SENTIMENT, precision="bfloat16")
    found = model(body).json
    assert [each["score"] for each in found] == pytest.approx([e["score"] for e in exact], abs=0.05)
    assert found != exact and "packed tokens" in model.description["acceleration"]
    assert "bfloat16, which moved the probe's outputs" in model.description["precision"]
    with pytest.raises(LoadError, match="`precision` is for transformers models"):
        script("def model_fn(d): pass\ndef predict_fn(x, m): return x", precision="float16")


def test_with_precision_a_script_still_gets_float32(load, tmp_path):
    code = IMPORTS + OWN.replace(".tolist()", ".numpy()")
    code += "model_fn = lambda d: Own(d)\ndef predict_fn(data, model): return model(data['inputs'])"
    write(tiny.encoder(tmp_path, "electra", "AutoModel"), {"code/inference.py": code})
    (exact,) = load(tmp_path)({"inputs": "a film"}).json
    (found,) = load(tmp_path, precision="bfloat16")({"inputs": "a film"}).json
    assert found == pytest.approx(exact, abs=0.1) and found != exact
