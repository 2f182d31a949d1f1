import json
import os

import pytest
from rehost.configs import LoadError
from rehost.sources.workspace import views
from support import CSV, JSON, local, tar, write

MODEL = "def model_fn(model_dir): return None\n"
ECHO = MODEL + "def transform_fn(model, body, content_type, accept): return body\n"


def transform(line):
    return f"{MODEL}def transform_fn(model, body, content_type, accept, context):\n    {line}\n"


def test_hooks_run_in_order_and_the_description_says_whose_they_are(script):
    model = script("""
        steps = []
        def pre_model_fn(model_dir): steps.append("pre")
        def model_fn(model_dir): steps.append(type(model_dir).__name__); return 10
        def model_warmup_fn(model_dir, model): steps.append(model)
        def predict_fn(data, model): return {"steps": steps, "nested": [data * model]}
        def ping(): raise NotImplementedError
    """)
    assert model([1, 2]).json == {"steps": ["pre", "str", 10], "nested": [[10, 20]]}
    hooks = model.description["hooks"]
    assert (hooks["predict_fn"], hooks["input_fn"]) == ("script", "default")


@pytest.mark.parametrize(
    ("content_type", "kind"),
    [
        (JSON, "str"),
        (CSV, "str"),
        ("text/plain", "bytearray"),
        (f"{JSON}; charset=utf-8", "bytearray"),
        (None, "bytearray"),
    ],
)
def test_body_types(script, content_type, kind):
    model = script(transform("return [type(body).__name__, content_type, accept]"))
    assert model("1", content_type, accept="*/*").json == [kind, content_type, JSON]


@pytest.mark.parametrize(
    ("result", "body", "content_type"),
    [
        ("'é', 'text/plain'", "é".encode(), "text/plain"),
        ("bytearray(b'raw')", b"raw", CSV),
        ("{'a': 1}", b'{\n  "a": 1\n}', CSV),
        ("None", b"null", CSV),
        ("'cat', 1", b'[\n  "cat",\n  1\n]', CSV),
    ],
)
def test_return_values(script, result, body, content_type):
    answer = script(transform(f"return {result}"))("1", accept=CSV)
    assert (answer.body, answer.content_type) == (body, content_type)


def test_the_default_accept_variable(script):
    model = script(transform("return accept"), env={"SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT": CSV})
    assert model("1").text == CSV


def test_the_context_goes_by_signature_and_follows_the_current_request(script):
    model = script("""
        def model_fn(model_dir, size=3, name="x", ctx=None): return size, name, ctx
        def input_fn(body, content_type="text/csv", **kwargs): return kwargs
        def predict_fn(data, model, anything):
            anything.set_response_header(0, "X-Seen", model[2].get_all_request_header(0)["X-My-Tag"])
            anything.set_response_status(201, "made")
            return [data, *model[:2], anything.system_properties["gpu_id"]]
    """)
    for tag in ("first", "second"):
        answer = model("1", headers={"x-my-tag": tag})
        assert (answer.status, answer.headers["X-Seen"]) == (201, tag)
        assert json.loads(answer.body) == [{}, 3, "x", None]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (ECHO + "def input_fn(a, b): pass", "transform_fn beside input_fn"),
        (MODEL, "must define predict_fn"),
        ("def predict_fn(data, model): pass", "must define model_fn"),
        (MODEL + "def predict_fn(data): pass", r"must take \(data, model\)"),
        (
            "def model_fn(d):\n  raise OSError('no weights')",
            "code/inference.py, line 2, in model_fn: OSError: no weights",
        ),
        ("import cv2", "opencv-python-headless"),
        ("import sys; sys.exit(3)", "SystemExit"),
        ("print 'old'", "not valid Python 3"),
    ],
)
def test_load_errors(script, code, message):
    with pytest.raises(LoadError, match=message):
        script(code)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("raise KeyError('x')", 500, "KeyError: 'x'"),
        ("raise SystemExit", 500, "SystemExit"),
        ("raise MemoryError", 507, "MemoryError"),
        ("return object()", 500, "cannot be written as JSON"),
        ("import json; json.loads(body)", 400, "not valid JSON"),
        ("import json; json.loads('oops')", 500, "JSONDecodeError"),
        ("context.set_response_header(0, 'X', 'a\\r\\nSet-Cookie: b')", 500, "HTTP forbids"),
        (
            "from sagemaker_inference import errors; raise errors.GenericInferenceToolkitError(422, 'no')",
            422,
            "no",
        ),
        (
            "from ts.utils.util import PredictionException; raise PredictionException('late', 409)",
            409,
            "late",
        ),
    ],
)
def test_a_failure_gets_its_status_and_no_traceback(script, line, status, message):
    answer = script(transform(line))("{")
    error = json.loads(answer.body)
    assert answer.status == error["code"] == status
    assert message in error["message"]
    assert "id-1" in error["message"]
    assert "Traceback" not in answer.text


def test_the_callers_mistakes_are_4xx(script):
    model = script(MODEL + "def predict_fn(data, model): return data")
    mistakes = [model("{"), model(""), model("1", "image/png"), model("1", accept="text/xml")]
    assert [answer.status for answer in mistakes] == [400, 400, 415, 406]
    model = script(
        MODEL + "def input_fn(body, kind): return int(body)\ndef predict_fn(d, m): return d"
    )
    assert model("x").status == 400


def test_a_secret_stays_out_of_an_error(script, monkeypatch):
    monkeypatch.setenv("VAULT", "hunter2-secret")
    model = script(
        transform("import os; raise OSError(os.environ['TOKEN'])"),
        env={"TOKEN": {"from_env": "VAULT"}},
    )
    assert "OSError: ***" in model("1").text


def test_a_hook_that_yields_streams(script):
    model = script(transform("yield 'a'; yield b'b'; assert body == '1', 'broke'"))
    assert (model("1").chunks, model("1").broken) == ([b"a", b"b"], None)
    assert "broke" in model("2").broken


@pytest.mark.parametrize(
    "place", ["code/inference.py", "inference.py", "./top/code/inference.py", "top/inference.py"]
)
def test_layouts(load, tmp_path, place):
    assert load(tar(tmp_path / "m.tar.gz", {place: ECHO, "._top": "x"}))("7").text == "7"


def test_a_script_in_another_place_is_never_ignored(load, tmp_path):
    write(tmp_path, {"code/serve.py": ECHO, "model.pt": ""})
    with pytest.raises(LoadError, match="code/inference.py, inference.py.*code/serve.py"):
        load(tmp_path)
    env = {"SAGEMAKER_PROGRAM": "serve.py", "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/model/code"}
    assert load(tmp_path, env=env)("7").text == "7"
    with pytest.raises(LoadError, match="looked for code/typo.py"):
        load(tmp_path, env={"SAGEMAKER_PROGRAM": "typo.py"})


def test_a_script_from_outside_the_archive(load, tmp_path, s3):
    files = {
        "run.py": "import helper\n" + transform("return helper.WORD"),
        "helper.py": "WORD = 'hi'",
    }
    folder, empty = write(tmp_path / "code", files), write(tmp_path / "model", {})
    packed = tar(tmp_path / "sourcedir.tar.gz", files)
    s3.upload_file(str(packed), "models", "sourcedir.tar.gz")
    program = {"SAGEMAKER_PROGRAM": "run.py"}
    for args in (
        {"script": str(folder / "run.py")},
        {"script": str(folder), "env": program},
        {"script": str(packed), "env": program},
        {"env": program | {"SAGEMAKER_SUBMIT_DIRECTORY": "s3://models/sourcedir.tar.gz"}},
    ):
        assert load(empty, **args)("1").text == "hi"


def test_neighbours_may_have_any_name(script):
    neighbours = ["code/utils.py", "code/model.py", "code/configs/a.py", "handlers/__init__.py"]
    code = "import utils, model as m, configs.a, handlers\n" + transform(
        "return utils.N + m.N + configs.a.N + handlers.N"
    )
    assert script(code, dict.fromkeys(neighbours, "N = 1"))("1").json == 4


def test_variables_are_set_before_the_import(script):
    code = (
        "import os; SEEN = os.environ['lower'], os.path.samefile(os.environ['SM_MODEL_DIR'], '.')\n"
    )
    assert script(code + transform("return list(SEEN)"), env={"lower": "x"})("1").json == [
        "x",
        True,
    ]


def test_the_users_folder_is_never_altered_and_weights_are_not_copied(load, tmp_path):
    code = "import os\n" + transform(
        "linked = os.stat('big').st_nlink > 1; open('big', 'ab').write(b'!'); open('small', 'w').write('new'); "
        "open('made', 'w'); return [linked, os.path.getsize('big')]"
    )
    size = views.MAX_COPIED_FILE + 1
    write(tmp_path, {"code/inference.py": code, "big": bytes(size), "small": "old"})
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert load(tmp_path)("1").json == [True, size + 1]
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_the_fixed_path_leads_to_this_models_folder(script):
    code = "import os, helper\n" + transform(
        "return [open(f'/opt/ml/model/{body}').read(), open(helper.P).read(), open(os.environ['P']).read(), '/opt/ml/models']"
    )
    files = {"w": "mine", "code/helper.py": "P = '/opt/ml/model' + '/w'"}
    assert script(code, files, env={"P": "/opt/ml/model/w"})("w").json == ["mine"] * 3 + [
        "/opt/ml/models"
    ]
    assert not os.path.exists("/opt/ml/model")


def test_the_toolkits_import(script):
    model = script(
        """
        import sagemaker_inference.default_inference_handler
        from sagemaker_inference import content_types, decoder, encoder, environment, utils
        from sagemaker_huggingface_inference_toolkit import decoder_encoder
        from sagemaker_containers.beta.framework import encoders, env, modules, server, worker
        from sagemaker_pytorch_serving_container import default_pytorch_inference_handler
        import mms.context, ts.context
        def model_fn(model_dir): assert environment.model_dir == model_dir
        def input_fn(body, kind): return decoder.decode(body, kind)
        def predict_fn(data, model): return data + decoder_encoder.decode("1", content_types.JSON)
        def output_fn(data, accept): return encoder.encode(data, utils.parse_accept(accept)[0])
    """,
        contract="sagemaker",
    )
    assert model("1,2", CSV).json == [2, 3]
    assert model("1,2", CSV, accept="text/xml").status == 406


@pytest.mark.parametrize(
    ("files", "env", "contract", "reason"),
    [
        ({"inference.py": ECHO}, {}, "sagemaker", "no sign"),
        ({"inference.py": "import torch, sklearn"}, {}, "pytorch", "imports torch"),
        ({"model.pth": "", "._x.joblib": ""}, {}, "pytorch", "model.pth"),
        ({"inference.py": "import joblib"}, {}, "sklearn", "joblib"),
        ({"inference.py": "import torch, transformers"}, {}, "huggingface", "transformers"),
        (
            {"inference.py": "import torch", "config.json": '{"model_type": "bert"}'},
            {},
            "huggingface",
            "config.json",
        ),
        ({"inference.py": "import torch", "config.json": '{"lr": 1}'}, {}, "pytorch", "torch"),
        ({"inference.py": "import torch"}, {"HF_TASK": "ner"}, "huggingface", "HF_TASK"),
        ({"inference.py": "import torch\n" + MODEL, "ops.so": ""}, {}, "pytorch", "torch"),
        ({"service.py": "def handle(data, context): pass"}, {}, "mms", "service.py"),
    ],
)
def test_detection_says_which_and_why(tmp_path, files, env, contract, reason):
    plan = local.planned(write(tmp_path, files), env=env).plan
    assert plan.contract == contract
    assert reason in plan.reason


def test_an_unknown_contract_and_an_unknown_archive(tmp_path):
    with pytest.raises(LoadError, match="Did you mean 'pytorch'"):
        local.planned(tmp_path, contract="torch")
    with pytest.raises(LoadError, match="it holds notes.txt"):
        local.planned(write(tmp_path, {"notes.txt": ""}))


def test_a_scripts_own_enum_leaves_the_replica_as_plain_text(script):
    answer = script("""
        import enum
        class Word(str, enum.Enum):
            CSV, TRACE = "text/csv", "X-Trace"
        def model_fn(model_dir): pass
        def transform_fn(model, body, content_type, accept, context):
            context.set_response_header(0, Word.TRACE, "1")
            return "1,2", Word.CSV
    """)({})
    assert (answer.content_type, answer.headers["X-Trace"]) == ("text/csv", "1")
    assert set(map(type, [answer.content_type, *answer.headers])) == {str}
