import base64
import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.cli.check import findings
from rehost.configs import LoadError
from rehost.handlers import RequestError
from rehost.handlers.contracts.tensorflow import converter
from support import CSV, JSON, REPOSITORY, cortex, tar, write
from support.local import planned, request

LINES = "application/jsonlines"
DOUBLE = {"SAGEMAKER_TFS_DEFAULT_MODEL_NAME": "double"}
INPUTS = REPOSITORY / "tests/inputs"


def asking(text):
    return {"X-Amzn-SageMaker-Custom-Attributes": text}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    import tensorflow as tf

    folder, module = tmp_path_factory.mktemp("saved"), tf.Module()
    cortex.saved_model(folder / "a/double/1", 2.0)
    cortex.saved_model(folder / "a/double/010", 20.0)

    @tf.function(
        input_signature=[
            tf.TensorSpec([None, 2], tf.float32, "a"),
            tf.TensorSpec([None], tf.int32, "n"),
        ]
    )
    def several(a, n):
        return {"sum": tf.reduce_sum(a, 1) * tf.cast(n, tf.float32), "n": n}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "text")])
    def strings(text):
        return {"same": text, "same_bytes": text}

    tf.saved_model.save(
        module, str(folder / "mixed/1"), {"serving_default": several, "strings": strings}
    )
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        examples = v1.placeholder(tf.string, [None])
        x = tf.io.parse_example(examples, {"x": tf.io.FixedLenFeature([1], tf.float32)})["x"]
        labels = tf.tile([["no", "yes"]], [tf.shape(x)[0], 1])
        signatures = {
            "serving_default": v1.saved_model.classification_signature_def(
                examples, labels, tf.concat([1 - x, x], 1)
            ),
            "value": v1.saved_model.regression_signature_def(examples, x * 2),
        }
        builder = v1.saved_model.Builder(str(folder / "old/1"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return folder


@pytest.fixture
def scripted(load, saved, tmp_path):
    def scripted(files, env=None):
        shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
        return load(write(tmp_path, files), env=DOUBLE | (env or {}))

    return scripted


@pytest.mark.parametrize(
    ("body", "kind", "instances"),
    [
        ("[1,2]\n[3,4]\n", LINES, [[1, 2], [3, 4]]),
        ("[[1,2],[3,4]]", JSON, [[1, 2], [3, 4]]),
        ("[1,2,3]", JSON, [[1, 2, 3]]),
        ('{"a":1}', "application/jsons", [{"a": 1}]),
        ('"a] [b"', JSON, ["a] [b"]),
        ("1\n2", LINES, [1, 2]),
        ("[1,2][3,4]", JSON, [[1, 2], [3, 4]]),
        ("1,2\r\n3,4.5\r\n", "text/csv; charset=utf-8", [[1, 2], [3, 4.5]]),
        ("\ufeff1\n2", CSV, [1, 2]),
        ('Eve,"b,c","1",01', CSV, [["Eve", "b,c", 1, "01"]]),
    ],
)
def test_the_converter(body, kind, instances):
    assert converter.to_request(body.encode(), kind) == {"instances": instances}


@given(st.text('[]{}",:1.e \nab', max_size=20), st.sampled_from([JSON, CSV]))
def test_any_text_is_a_request_or_a_clear_error(text, kind):
    try:
        assert isinstance(converter.to_request(text.encode(), kind), dict)
    except RequestError as error:
        assert error.status == 400


def test_rows_columns_versions_and_models(load, saved):
    model = load(saved, env=DOUBLE)
    assert model.description["savedModels"] == {"double": [1, 10], "mixed": [1], "old": [1]}
    assert model({"instances": [0.5]}).json == {"predictions": [10.0]}
    assert model({"instances": [{"x": 0.05}]}, headers=asking("a=b,tfs-model-version=1")).text == (
        '{\n    "predictions": [0.1\n    ]\n}'
    )  # fmt: skip
    assert model({"inputs": {"x": [1], "extra": 0}}).json == {"outputs": [20.0]}
    lines = model("1\n2", CSV, LINES)
    assert (lines.json, lines.content_type) == ({"predictions": [20, 40]}, LINES)
    assert lines.text == '{    "predictions": [20.0, 40.0    ]}'
    mixed = asking("tfs-model-name=mixed")
    assert model('{"a": [1, 2], "n": 2}\n{"a": [3, 4], "n": 1}', LINES, headers=mixed).json == {
        "predictions": [{"n": 2, "sum": 6}, {"n": 1, "sum": 7}]
    }
    assert model({"inputs": {"a": [[1, 2]], "n": [2]}}, headers=mixed).json == {
        "outputs": {"n": [2], "sum": [6]}
    }
    wrapped = {"b64": base64.b64encode(b"hi").decode()}
    assert model(
        {"signature_name": "strings", "instances": [wrapped, "hi"]}, headers=mixed
    ).json == {"predictions": [{"same": "hi", "same_bytes": wrapped}] * 2}


def test_classify_and_regress(load, saved):
    model, examples = load(saved, env={"SAGEMAKER_TFS_DEFAULT_MODEL_NAME": "old"}), [{"x": 0.25}]
    classified = model({"examples": examples}, headers=asking("tfs-method=classify"))
    assert classified.json == {"results": [[["no", 0.75], ["yes", 0.25]]]}
    body = {"signature_name": "value", "context": {"x": [1.5]}, "examples": [{}, {"x": 2.0}]}
    assert model(body, headers=asking("tfs-method=regress")).json == {"results": [3, 4]}
    assert model({"examples": examples}, headers=asking("tfs-method=regress")).status == 400


def test_bad_requests_get_tensorflow_servings_errors(load, saved):
    model, mixed = load(saved, env=DOUBLE), "tfs-model-name=mixed"
    for body, kind, attributes, status, text in [
        ("{", JSON, "", 400, "JSON Parse error"),
        ("1", "image/png", "", 415, "Unsupported Media Type: image/png"),
        ({"examples": []}, JSON, "", 400, "Missing 'inputs' or 'instances' key"),
        ({"instances": []}, JSON, "", 400, "at least one"),
        ({"instances": ["1"]}, JSON, "", 400, "not of expected type: float"),
        ({"instances": [[1], ["]["]]}, JSON, "", 400, "element: 1 of 'instances' list. Error: "),
        ({"instances": [{"x": True}]}, JSON, "", 400, "0 key: x of 'instances' list"),
        ({"junk": 1}, JSON, "", 400, "Failed to process element: 0 key: junk of 'instances'"),
        ({"inputs": ["a"]}, JSON, "", 400, '"a" Type: String is not of expected type: float'),
        ({"instances": [None]}, JSON, "", 400, "not of expected type: float"),
        ({"instances": [[1], [1, 2]]}, JSON, "", 400, "differ in length"),
        ({"instances": [1], "signature_name": "no"}, JSON, "", 400, "serving_default"),
        ({"instances": [[1]], "signature_name": "kinds"}, JSON, "", 400, "no first axis in common"),
        ('{"instances": [1]}\n{"instances": [2]}', LINES, "", 400, "several whole requests"),
        ({"a": [1, 2], "n": 1.0}, JSON, mixed, 400, "not of expected type: int32"),
        ({"a": [1, 2], "n": 2**31}, JSON, mixed, 400, "out of the range"),
        ({"a": [1, 2]}, JSON, mixed, 400, "exactly the signature's inputs: a, n"),
        ("1", JSON, "tfs-model-name=gone", 404, "Latest(gone)"),
        ("1", JSON, "tfs-model-version=2", 404, "Specific(double, 2)"),
        ("1", JSON, "tfs-method=explain", 400, "predict, classify, regress"),
    ]:
        answer = model(body, kind, headers=asking(attributes))
        assert (answer.status, text in json.loads(answer.body)["error"]) == (status, True), answer


def test_batching_is_the_endpoints_choice(load, saved):
    assert not load(saved).handler.batched
    model = load(saved, env=DOUBLE | {"SAGEMAKER_TFS_ENABLE_BATCHING": "true"})
    older = asking("tfs-model-version=1")
    answers = model.together(
        [
            request("1\n2", CSV),
            request("x", CSV),
            request("3", CSV),
            request("3", CSV, headers=older),
        ]
    )
    assert [a.status == 200 and a.json["predictions"] for a in answers] == [
        [20, 40],
        False,
        [60],
        [6],
    ]
    assert "up to 8 rows" in model.description["batching"]


def test_input_and_output_handlers(scripted):
    code = """
import json, vendored
def input_handler(data, context):
    if context.request_content_type != "text/plain": raise ValueError("only text")
    return json.dumps({"instances": json.loads(data.read())})
def output_handler(response, context):
    facts = [response.status_code, response.json(), context.model_name, context.method, context.accept_header]
    assert response.text == response.content.decode()
    return json.dumps(facts), "application/x-mine"
"""
    files = {
        "code/inference.py": code,
        "code/lib/vendored.py": "",
        "code/requirements.txt": "absent",
    }
    model = scripted(files)
    answer = model("[1]", "text/plain")
    assert (answer.json, answer.content_type) == (
        [200, {"predictions": [20]}, None, None, JSON],
        "application/x-mine",
    )
    assert model('["a"]', "text/plain", "*/*", asking("tfs-model-name=double")).json[::2] == [
        400,
        "double",
        "*/*",
    ]
    failed = model("[1]", JSON)
    assert (failed.status, json.loads(failed.body)) == (500, {"error": "only text"})


def test_a_handler_calls_its_models_at_the_rest_uri(scripted):
    code = """
import json, requests
def handler(data, context):
    first = requests.post(context.rest_uri, data=data).json()["predictions"]
    base = context.rest_uri.rpartition(":")[0]
    second = requests.post(base + "/versions/1:predict", json={"instances": first}).json()
    metadata = requests.get(base + "/metadata").json()["metadata"]["signature_def"]["signature_def"]
    states = requests.get(base).json()["model_version_status"]
    gone = requests.post(context.rest_uri.replace("double", "gone"), data="{}").status_code
    return json.dumps([second, list(metadata["serving_default"]["inputs"]), [s["version"] for s in states], gone]), "application/json"
"""
    model = scripted({"code/inference.py": code}, env={"http_proxy": "http://127.0.0.1:9"})
    assert model({"instances": [1]}).json == [{"predictions": [40]}, ["x"], ["10", "1"], 404]


def test_a_script_sees_the_servers_own_errors_and_large_replies(scripted):
    code = """
import requests
def handler(data, context):
    response = requests.post(context.rest_uri, data=data.read())
    if response.status_code != 200: raise ValueError(response.text)
    return response.content, context.accept_header
"""
    model = scripted({"code/inference.py": code})
    empty = model("")
    assert (empty.status, "The document is empty" in empty.text) == (500, True)
    assert model({"instances": [0.5] * 100_000}).json == {"predictions": [10] * 100_000}


def test_with_code_but_no_script_nothing_is_converted(scripted):
    model = scripted({"code/requirements.txt": ""})
    assert (model({"instances": [1]}).json, model("1", CSV).status) == ({"predictions": [20]}, 400)


@pytest.mark.parametrize(("top", "name"), [("1", "model"), ("export/Servo/1700000000", "Servo")])
def test_an_archives_lone_folders_name_its_model(load, saved, tmp_path, top, name):
    source = saved / "a/double/1"
    files = {
        f"{top}/{p.relative_to(source)}": p.read_bytes() for p in source.rglob("*") if p.is_file()
    }
    model = load(tar(tmp_path / "model.tar.gz", files))
    assert model("1", CSV, headers=asking(f"tfs-model-name={name}")).json == {"predictions": [2]}


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"saved_model.pb": ""}, "no numbered folder.*1/saved_model.pb"),
        ({"1/saved_model.pb": "damaged"}, "cannot load the model model"),
        ({"1/saved_model.pb": "", "code/inference.py": "def input_handler(d, c): pass"}, "or both"),
        (
            {
                "1/saved_model.pb": "",
                "code/inference.py": "import tensorflow_serving.apis\ndef handler(d, c): pass",
            },
            "gRPC",
        ),
        (
            {
                "1/saved_model.pb": "",
                "code/inference.py": "import grpc\ndef handler(d, c): c.channel.unary_unary('m')",
            },
            "gRPC",
        ),
        (
            {"1/saved_model.pb": "", "code/inference.py": "def handler(d, c): 'localhost:8501'"},
            "port 8501.*rest_uri",
        ),
        ({"a/m/1/saved_model.pb": "", "b/m/1/saved_model.pb": ""}, "both hold a model named m"),
    ],
)
def test_what_cannot_be_served_says_why(load, tmp_path, files, reason):
    with pytest.raises(LoadError, match=reason):
        load(write(tmp_path, files))


def test_a_request_is_refused_where_its_model_would_be_a_guess(load, saved):
    model = load(saved)
    refused = model("1", CSV)
    assert (refused.status, "Set SAGEMAKER_TFS_DEFAULT_MODEL_NAME" in refused.text) == (400, True)
    assert model("1", CSV, headers=asking("tfs-model-name=double")).json == {"predictions": [20]}


def test_strings_keep_their_bytes(load, saved):
    model, data = load(saved, env={"SAGEMAKER_TFS_DEFAULT_MODEL_NAME": "mixed"}), b"\xff\xfe" * 50

    def echoed(value):
        return model({"signature_name": "strings", "instances": [value]})

    whole = base64.b64encode(data).decode()
    for spelling in (base64.encodebytes(data).decode(), whole.rstrip("="), f" {whole}\r\n"):
        body = echoed({"b64": spelling}).body
        assert (data in body, whole.encode() in body) == (True, True)
    assert "é".encode() in echoed("é").body
    assert [echoed({"b64": bad}).status for bad in ("a", "a*bc", 1)] == [400] * 3


def test_a_keras_2_export_with_an_optimizer_is_served(load):
    sample = json.loads((INPUTS / "keras2_savedmodel.expected.json").read_text())
    answer = load(INPUTS / "keras2_savedmodel")(sample["rows"]).json["predictions"]
    assert answer == [pytest.approx(row, 1e-6) for row in sample["expected"]]


@pytest.mark.parametrize("init_key", ["legacy_init_op", "saved_model_main_op", None])
def test_an_old_graph_runs_whatever_its_signatures_say(load, tmp_path, init_key):
    """Its variable is restored, and its table is filled from an asset."""
    import tensorflow as tf
    from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

    def signature(given, wanted, dtype):
        return SignatureDef(
            inputs={"x": TensorInfo(name=given, dtype=dtype.as_datatype_enum)},
            outputs={"y": TensorInfo(name=wanted, dtype=dtype.as_datatype_enum)},
        )

    v1, words = tf.compat.v1, write(tmp_path, {"words.txt": "no\nyes\n"}) / "words.txt"
    with tf.Graph().as_default(), v1.Session() as session:
        x, word = v1.placeholder(tf.float32, [None, 1], "x"), v1.placeholder(tf.string, name="word")
        tf.add(x / 2, v1.Variable(3.0, use_resource=False), "y")
        table = v1.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), -1
        )
        tf.identity(table.lookup(word), "index")
        session.run(v1.global_variables_initializer())
        signatures = {
            "serving_default": signature("x:0", "y:0", tf.float32),
            "mistyped": signature("word", "index", tf.float32),
            "broken": signature("gone:0", "y:0", tf.float32),
        }
        signatures["twice"] = signature("x:0", "y:0", tf.float32)
        signatures["twice"].outputs["z"].CopyFrom(signatures["twice"].outputs["y"])
        builder = v1.saved_model.Builder(str(tmp_path / "model/1"))
        assets, init = v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS), v1.tables_initializer()
        if init_key:
            v1.add_to_collection(init_key, init)
        builder.add_meta_graph_and_variables(
            session, ["serve"], signatures, assets, main_op=None if init_key else init
        )
        builder.save()
    words.unlink()
    model = load(tmp_path / "model")
    assert model({"instances": [1, 2]}).json == {"predictions": [3.5, 4]}
    assert model({"instances": [[1, 2]]}).json == {"predictions": [[3.5, 4]]}
    mistyped = {"signature_name": "mistyped", "instances": ["yes", "maybe"]}
    assert model(mistyped).json == {"predictions": [1, -1]}
    assert model({"signature_name": "twice", "inputs": 2}).json == {"outputs": {"y": 4, "z": 4}}
    assert "gone:0" in model({"signature_name": "broken", "instances": [1]}).text


def test_a_model_without_its_variables_does_not_load(load, saved, tmp_path):
    shutil.copytree(saved / "a/double/1", tmp_path / "1", ignore=shutil.ignore_patterns("var*"))
    with pytest.raises(LoadError, match="cannot load the model.*variables"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("op", "package"),
    [
        ("CaseFoldUTF8", "tensorflow-text"),
        ("TFText>RoundRobinTrim", "tensorflow-text"),
        ("SimpleMLInferenceOpWithHandle", "tensorflow-decision-forests"),
    ],
)
def test_the_servers_built_in_operations_bring_their_package(tmp_path, op, package):
    from rehost.handlers.runtimes.saved_model import SavedModel, saved_model_pb2

    saved = saved_model_pb2.SavedModel()
    graph = saved.meta_graphs.add().graph_def
    graph.node.add(name=op, op="Identity", input=[op])
    write(tmp_path, {"named/1/saved_model.pb": saved.SerializeToString()})
    assert package not in planned(tmp_path / "named").plan.recipe.packages.needed
    graph.library.function.add().node_def.add(name="a", op=op)
    write(tmp_path, {"used/1/saved_model.pb": saved.SerializeToString()})
    assert package in planned(tmp_path / "used").plan.recipe.packages.needed
    with pytest.raises(LoadError, match=f"operations of {package}.*`requirements`"):
        SavedModel(tmp_path / "used/1")


def test_an_assigned_gpu_that_tensorflow_cannot_use_fails_the_load(load, saved):
    with pytest.raises(LoadError, match=r"A GPU is assigned.*tensorflow\[and-cuda\]"):
        load(saved, on_gpu=True)


def test_an_archives_own_script_comes_before_the_universal_one(load, saved, s3, tmp_path):
    code = (
        "import requests\ndef handler(d, c): return '%s ' + requests.post(c.rest_uri, d).text, ''"
    )
    s3.put_object(Bucket="models", Key="code/inference.py", Body=code % "universal")
    s3.put_object(Bucket="models", Key="code/requirements.txt", Body="numpy")
    env = {
        "SAGEMAKER_MULTI_MODEL": "true",
        "SAGEMAKER_MULTI_MODEL_UNIVERSAL_BUCKET": "models",
        "SAGEMAKER_MULTI_MODEL_UNIVERSAL_PREFIX": "code/",
    }
    shutil.copytree(saved / "a/double/1", tmp_path / "1")
    for files, who in (({}, "universal"), ({"code/inference.py": code % "own"}, "own")):
        model = load(write(tmp_path, files), env=env)
        # The archive has been chosen, so the container passed over a model's name.
        words = model({"instances": [1]}, headers=asking("tfs-model-name=other")).text.split()
        assert (words[0], words[3]) == (who, "[2.0")
        assert (
            planned(tmp_path, env=env).plan.recipe.packages.requirements_file
            == "script/requirements.txt"
        )


def test_hooks_under_a_tensorflow_image_get_a_way_out_that_works(load):
    source = INPUTS / "tf_image_with_hooks"
    args = {"source": str(source), "image": "tensorflow-inference:2.19-cpu", "libraries": "server"}
    (checked,) = findings.examine_named([("test", args)])
    (problem,) = checked.problems
    name, value = re.search(r"remove `image`.* set (\w+)=(\S+) in `env`", problem).groups()
    sample = json.loads((INPUTS / "tf_image_with_hooks.expected.json").read_text())
    assert load(source, env={name: value})(sample["rows"]).json == pytest.approx(sample["expected"])
