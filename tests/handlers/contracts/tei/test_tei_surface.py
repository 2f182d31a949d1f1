"""Every variable that TEI 1.2.3 to 1.9.3 reads, and the models that rehost refuses."""

import json
import shutil

import pytest
from rehost.configs import LoadError
from rehost.handlers.contracts.tei import settings
from support import local, tei, write
from support.tei import MINILM, image

# For each variable: a value, and the setting that it leads to.
SUPPORTED = {
    "AUTO_TRUNCATE": ("false", {"truncates": False}),
    "DEFAULT_PROMPT": ("Find: ", {"default_prompt": "Find: "}),
    "DEFAULT_PROMPT_NAME": ("query", {"default_prompt": "query: "}),
    "DENSE_PATH": ("", {"dense": ()}),
    "HF_MODEL_ID": ("/opt/ml/model/", {"model_id": "/opt/ml/model/"}),
    "MAX_BATCH_REQUESTS": ("4", {"max_size": 4}),
    "MAX_BATCH_TOKENS": ("16", {"max_tokens": 16}),
    "MAX_CLIENT_BATCH_SIZE": ("100", {"max_inputs": 100}),
    "MAX_CONCURRENT_REQUESTS": ("9", {"max_queue": 9}),
    "PAYLOAD_LIMIT": (str(2**22), {"max_body_mb": 4}),
    "POOLING": ("last-token", {"pooling": "last-token"}),
    "SERVED_MODEL_NAME": ("mine", {"served_name": "mine"}),
    "TASK": ("sentence-similarity", {"route": "/similarity"}),
}
REFUSED = ["AIP_PREDICT_ROUTE", "API_KEY", "REVISION"]
# Fetching from the Hub reads the first line. The container's entry point overwrites MODEL_ID.
NO_BEARING = [
    "HF_API_TOKEN",
    "HF_MODEL_REVISION",
    "HF_TOKEN",
    "AIP_HEALTH_ROUTE",
    "AIP_HTTP_PORT",
    "CORS_ALLOW_ORIGIN",
    "CUDA_COMPUTE_CAP",
    "DISABLE_SPANS",
    "DTYPE",
    "GRPC_MAX_PARALLEL_STREAM_REQUESTS",
    "HF_HUB_USER_AGENT_ORIGIN",
    "HOSTNAME",
    "HUGGINGFACE_HUB_CACHE",
    "JSON_OUTPUT",
    "LOG_LEVEL",
    "MODEL_ID",
    "OTLP_ENDPOINT",
    "OTLP_SERVICE_NAME",
    "PORT",
    "PROMETHEUS_PORT",
    "TOKENIZATION_WORKERS",
    "TRUST_REMOTE_CODE",
    "UDS_PATH",
    "USE_FLASH_ATTENTION",
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Planning reads neither the weights nor the tokenizer, so they are left empty."""
    folder = tei.add_dense(tei.embedder(tmp_path_factory.mktemp("saved")), 8)
    return write(folder, {"model.safetensors": "", "tokenizer.json": ""})


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def read(source, version="1.9.3", device="cpu", **env):
    args = {"image": image(version, device)} if version else {"contract": "tei"}
    found = local.planned(source, env=env, **args)
    given = {k: v for k, v in found.plan.settings.items() if k != "env"}
    return vars(settings.of(found.archive, found.archive.root)) | given | given["batch"]


@pytest.mark.parametrize("name", SUPPORTED)
def test_a_supported_variable(saved, name):
    value, expected = SUPPORTED[name]
    assert expected.items() <= read(saved, **{name: value}).items()
    assert not expected.items() <= read(saved).items()


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_variable(name):
    with pytest.raises(LoadError, match=f"env.{name} "):
        read(MINILM, **{name: "a"})


def test_variables_without_bearing(saved):
    assert read(saved, **dict.fromkeys(NO_BEARING, "1")) == read(saved)


def test_a_variable_that_the_release_did_not_read(saved):
    assert read(saved, "1.2.3", DEFAULT_PROMPT="a") == read(saved, "1.2.3")
    plan = local.planned(saved, image=image("1.2.3"), env={"DEFAULT_PROMPT": "a"}).plan
    assert "does not read DEFAULT_PROMPT" in plan.warnings[0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AUTO_TRUNCATE", "maybe"), ("DEFAULT_PROMPT_NAME", "other"), ("DENSE_PATH", "3_Dense"),
        ("DENSE_PATH", "../model/2_Dense"), ("MAX_CLIENT_BATCH_SIZE", "0"), ("PAYLOAD_LIMIT", "2MB"),
        ("POOLING", "max"), ("POOLING", "splade"), ("HF_MODEL_ID", "/opt/ml/model/other"),
    ],
)  # fmt: skip
def test_a_bad_value_is_named(saved, name, value):
    with pytest.raises(LoadError, match=name):
        read(saved, **{name: value})


def test_dense_modules_apply_as_in_each_release(folder):
    applied = {v: read(folder, v)["dense"] for v in ("1.7.0", "1.8.0", "1.8.2", "1.8.3")}
    assert applied == {"1.7.0": (), "1.8.0": ("2_Dense",), "1.8.2": (), "1.8.3": ("2_Dense",)}
    write(folder, {"onnx/model.onnx": ""})
    assert read(folder, device="gpu")["dense"] == ("2_Dense",)
    for version in (None, "1.8.3"):
        with pytest.raises(LoadError, match="set DENSE_PATH"):
            read(folder, version)
        assert read(folder, version, DENSE_PATH="2_Dense")["dense"] == ("2_Dense",)


def change(folder, **config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def test_defaults_without_the_files_of_sentence_transformers(folder):
    shutil.rmtree(folder / "1_Pooling")
    (folder / "sentence_bert_config.json").unlink()
    found = read(change(folder, model_type="xlm-roberta", pad_token_id=1))
    assert (found["pooling"], found["max_tokens"]) == ("cls", 510)
    with pytest.raises(LoadError, match="Set POOLING"):
        read(change(folder, model_type="mpnet"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"auto_map": {"AutoModel": "jinaai/jina-bert-implementation--a.B"}}, "code of its own"),
        ({"position_embedding_type": "alibi"}, "not absolute"),
        ({"model_type": "qwen2"}, "before 1.9"),
        ({"model_type": "qwen3", "use_bidirectional_attention": True}, "both directions"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "decoder"),
        ({"architectures": ["BertForTokenClassification"]}, "first token alone"),
        ({"architectures": None}, "`architectures`"),
    ],
)
def test_models_that_transformers_would_answer_differently(folder, config, message):
    with pytest.raises(LoadError, match=message):
        read(change(folder, **config), "1.8.2")


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors", "config.json"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(LoadError, match=name):
        read(folder)


def test_without_an_image_only_teis_own_variables_choose_it(folder):
    env = {"DENSE_PATH": ""}
    assert local.planned(folder, env=env).plan.contract == "tei"
    with pytest.raises(LoadError, match=r"`contract: tei`.*Set HF_TASK"):
        local.planned(folder)
    toolkits = local.planned(folder, env=env | {"HF_TASK": "feature-extraction"})
    write(folder, {"code/inference.py": "def output_fn(prediction, accept): pass"})
    assert toolkits.plan.contract == local.planned(folder, env=env).plan.contract == "huggingface"
    assert "runs no script" in local.planned(folder, image=image()).plan.warnings[0]
