"""TEI's answers, against sentence-transformers and transformers themselves."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rehost import sources
from rehost.configs import LoadError
from support import close_to, local, tei, tiny, write
from support.local import request
from support.over_http import over_http
from support.tei import MINILM, image

TEXTS = ["A cat.", "The quick brown fox jumps over the lazy dog, twice.", "é 字", "A dog."]
LONG = " ".join(f"word {number}" for number in range(40))
SCORES = "AutoModelForSequenceClassification"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tei.embedder(tmp_path_factory.mktemp("embedder"))


def test_minilm_with_no_archive_and_the_real_clients(load, monkeypatch):
    import openai
    from huggingface_hub import InferenceClient, constants

    model = load(MINILM, image=image())
    assert "packed tokens" in model.description["acceleration"]
    expected = tei.vectors(sources.fetch(MINILM, {}, 10**10), TEXTS)
    # The start of the vector that TEI's own test has recorded. TEI approximates GELU.
    (recorded,) = model({"inputs": "test", "dimensions": 128}).json
    assert recorded[:3] == close_to([0.020964134, 0.04565805, -0.066505864], 3e-4)
    assert len(recorded) == 128
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with over_http(model) as address:
        hub = InferenceClient(model=f"{address}/m")
        assert hub.feature_extraction(TEXTS).tolist() == close_to(expected)
        cut = hub.feature_extraction("a " * 300, truncate=True, truncation_direction="left")
        assert cut.tolist() == close_to(model({"inputs": "a " * 254}).json)
        alike = InferenceClient(model=f"{address}/m/similarity").sentence_similarity(
            TEXTS[0], TEXTS[1:]
        )
        assert alike == close_to((np.array(expected[1:]) @ expected[0]).tolist())
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="any", max_retries=0)
        found = client.embeddings.create(model="m", input=TEXTS)
        assert [each.embedding for each in found.data] == close_to(expected)
        assert (found.model, found.usage.prompt_tokens) == (MINILM[5:], 28)
        with pytest.raises(openai.APIStatusError, match="less than 256 tokens. Given: 302"):
            client.embeddings.create(model="m", input="a " * 300)


def test_hf_model_id_names_a_repository_or_a_folder(load, folder, tmp_path):
    unused = write(tmp_path, {"notes.txt": ""})
    plan = local.planned(unused, image=image(), env={"HF_MODEL_ID": MINILM[5:]}).plan
    assert plan.version.endswith(sources.fetch(MINILM, {}, 10**10).name)
    assert (plan.settings["workers"], plan.libraries.python) == (1, None)
    jumpstart = {"HF_MODEL_ID": "/opt/ml/model", "SAGEMAKER_PROGRAM": "inference.py"}
    model = load(folder, image=image("1.4.0", "gpu"), env=jumpstart)
    assert model({"inputs": TEXTS}).json == close_to(tei.vectors(folder, TEXTS))
    info = model(method="GET", path="/info").json
    assert (info["version"], info["max_input_length"]) == ("1.4.0", tei.MAX_TOKENS)


class TestAnEmbedder:
    @pytest.fixture(scope="class")
    @staticmethod
    def model(folder):
        with local.loaded(folder, image=image("1.8.2")) as model:
            yield model

    def test_options(self, model, folder):
        def alike(body, texts=TEXTS, **options):
            found = model({"inputs": texts, **body}).json
            assert found == close_to(tei.vectors(folder, texts, **options))

        alike({"normalize": False}, normalize_embeddings=False)
        alike({"dimensions": 8, "prompt_name": "query"}, truncate_dim=8, prompt_name="query")
        alike({"truncate": True, "unknown": 1, "prompt_name": None}, [LONG, "word " * 2000])
        end = model({"inputs": LONG, "truncate": True, "truncation_direction": "Left"}).json
        assert end == close_to(model({"inputs": LONG[LONG.index("word 29") :]}).json)

    def test_tokens(self, model, folder):
        (pieces,) = model({"inputs": "é Cats"}, path="/tokenize").json
        assert [list(each.values()) for each in pieces] == [
            [101, "[CLS]", True, None, None],
            [1041, "é", False, 0, 2],
            [8870, "Cats", False, 3, 7],
            [102, "[SEP]", True, None, None],
        ]
        ids = [each["id"] for each in pieces]
        assert model({"ids": ids}, path="/decode").json == ["e cats"]
        shown = model({"ids": [ids], "skip_special_tokens": False}, path="/decode").json
        assert shown == ["[CLS] e cats [SEP]"]
        body = {"inputs": ["a"], "add_special_tokens": False, "prompt_name": "query"}
        assert [p["text"] for p in model(body, path="/tokenize").json[0]] == ["query", ":", "a"]
        by_ids, by_text = model({"inputs": [ids, "é Cats"]}).json
        assert by_ids == close_to(by_text)
        states = tei.outputs(folder, "AutoModel", zip(TEXTS))
        found = model({"inputs": TEXTS}, path="/embed_all").json
        assert found == close_to([each.tolist() for each in states])

    BAD = [
        (b"{", "", 400, "parse"),
        (b'{"inputs": "\\ud800"}', "", 400, "parse"),
        ([], "", 422, "an object"),
        ({"text": "a"}, "", 422, "missing field `inputs`"),
        *(({"inputs": bad}, "", 422, "`inputs` must be") for bad in (None, 1, [["a"]], [-1], [1.0])),
        ({"inputs": "a", "normalize": "no"}, "", 422, "`normalize`"),
        ({"inputs": "a", "truncation_direction": "up"}, "", 422, "Right or Left"),
        *(({"inputs": bad}, "", 413, "cannot be empty") for bad in ("", [], ["a", ""], [10**9])),
        ({"inputs": ["a"] * 33}, "", 413, "batch size 33 > maximum allowed batch size 32"),
        ({"inputs": LONG}, "", 413, "less than 24 tokens. Given: 82"),
        ({"inputs": "a" * 6001}, "", 413, "less than 6000 characters"),
        ({"inputs": "a", "dimensions": 0}, "", 413, "positive"),
        ({"inputs": "a", "dimensions": 33}, "", 413, "smaller"),
        ({"inputs": "a", "prompt_name": "other"}, "", 413, "'query', 'passage'"),
        ({"inputs": []}, "/tokenize", 400, "cannot be empty"),
        ({"inputs": {"source_sentence": "a", "sentences": []}}, "/similarity", 400, "sentences"),
        ({"inputs": "a"}, "/predict", 424, "not a classifier"),
        ({"query": "a", "texts": ["b"]}, "/rerank", 424, "not a re-ranker"),
        ({"inputs": "a"}, "/embed_sparse", 424, "SPLADE"),
        ({"instances": []}, "/vertex", 404, "no route"),
    ]  # fmt: skip

    def test_bad_bodies_harm_no_other_request(self, model):
        good = [request({"inputs": text}) for text in TEXTS] + [request({"inputs": TEXTS})]
        alone = [model.together([each])[0].json for each in good]
        bad = [request(body, path=path) for body, path, _, _ in self.BAD]
        found = model.together(good[:2] + bad + good[2:])
        assert [each.json for each in found[:2] + found[-3:]] == close_to(alone)
        for answer, (body, _, status, message) in zip(found[2:-3], self.BAD, strict=True):
            error = json.loads(answer.body)
            assert (answer.status, list(error)) == (status, ["error", "error_type"]), body
            assert message in error["error"]
        assert model({"inputs": "a"}, "text/plain").status == 415
        refused = json.loads(model({"input": ["a"] * 33}, path="/v1/embeddings").body)
        assert (refused["code"], refused["type"]) == (413, "Validation")

    def test_callers_share_a_forward_pass(self, model, monkeypatch):
        from rehost.handlers.acceleration.encoders import onnx_layers

        passes, stock = [], onnx_layers.GraphLayers.__call__
        monkeypatch.setattr(
            onnx_layers.GraphLayers, "__call__", lambda *a: passes.append(a[2]) or stock(*a)
        )
        model.together([request({"inputs": "a"}), request({"inputs": ["b", "c d"]})])
        assert passes == [[3, 3, 4]]

    KEYS = [
        "inputs",
        "input",
        "ids",
        "query",
        "texts",
        "truncate",
        "truncation_direction",
        "prompt_name",
        "normalize",
        "dimensions",
        "parameters",
        "sentences",
        "source_sentence",
        "encoding_format",
    ]
    VALUES = st.recursive(
        st.none() | st.booleans() | st.integers(-1, 2**33) | st.floats() | st.text(max_size=5),
        lambda inner: st.lists(inner, max_size=3),
        max_leaves=5,
    )
    ROUTES = [
        "/embed",
        "/embed_all",
        "/similarity",
        "/predict",
        "/rerank",
        "/tokenize",
        "/decode",
        "/embeddings",
    ]

    @settings(max_examples=60)
    @given(
        st.sampled_from(ROUTES), VALUES, st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2)
    )
    def test_any_body_is_answered_or_refused(self, model, path, value, rest):
        found = model(dict.fromkeys(("inputs", "input", "ids"), value) | rest, path=path)
        assert found.status in (200, 400, 413, 422) or "odel is not a" in found.text, found.text


@pytest.mark.parametrize(
    ("model_type", "pooling", "is_packed"),
    [("mpnet", "cls_token", True), ("electra", "mean_tokens", False), ("qwen3", "lasttoken", False)],
)  # fmt: skip
def test_each_pooling_and_architectures_without_a_fast_path(
    load, tmp_path, model_type, pooling, is_packed
):
    sizes = {"num_key_value_heads": 2, "head_dim": 8} if model_type == "qwen3" else {}
    tei.embedder(tmp_path, model_type, pooling, **sizes)
    model = load(tmp_path, contract="tei")
    assert model.description["batching"].startswith("packed") == is_packed
    found = model.together([request({"inputs": text}) for text in TEXTS])
    assert [each.json[0] for each in found] == close_to(tei.vectors(tmp_path, TEXTS))
    (every,) = model({"inputs": TEXTS[0]}, path="/embed_all").json
    assert np.shape(every) == (5, 32)


def test_variables_choose_the_pooling_the_prompt_and_the_route(load, folder):
    env = {"POOLING": "cls", "DEFAULT_PROMPT_NAME": "query", "TASK": "sentence-similarity"}
    model = load(folder, env=env, accelerate=False)
    assert (model.description["contract"], model.description["task"]) == (
        "tei",
        "embedding, by cls pooling",
    )
    for prompt, parameters in (("query: ", None), ("passage: ", {"prompt_name": "passage"})):
        states = tei.outputs(folder, "AutoModel", [[prompt + text] for text in TEXTS])
        first, *others = (each[0] / each[0].norm() for each in states)
        inputs = {"source_sentence": TEXTS[0], "sentences": TEXTS[1:]}
        found = model({"inputs": inputs, "parameters": parameters}).json
        assert found == close_to([float(first @ each) for each in others])


@pytest.mark.parametrize(
    ("version", "too_long", "no_text", "no_texts", "size", "has_prompts"),
    [
        ("1.2.3", 413, 413, 413, 32, False),
        ("1.7.0", 413, 413, 400, 32, True),
        ("1.8.3", 413, 400, 400, 4, True),
        ("1.9.3", 200, 400, 400, 4, True),
        (None, 422, 400, 400, 4, True),
    ],
)
def test_each_releases_defaults(
    load, folder, version, too_long, no_text, no_texts, size, has_prompts
):
    args = {"image": image(version)} if version else {"contract": "tei"}
    model = load(folder, accelerate=False, **args)
    long = model({"inputs": LONG})
    assert (long.status, "AUTO_TRUNCATE" in long.text) == (too_long, not version)
    assert model({"inputs": ""}).status == no_text
    assert model({"inputs": []}, path="/tokenize").status == no_texts
    assert len(model({"inputs": "a", "dimensions": 4}).json[0]) == size
    prompted = model({"inputs": "a", "prompt_name": "query"}).json
    assert prompted == model({"inputs": "query: a" if has_prompts else "a"}).json


def test_dense_modules(load, tmp_path):
    tei.add_dense(tei.embedder(tmp_path), 16, 8)
    model = load(tmp_path, image=image("1.8.3"), accelerate=False)
    assert model({"inputs": TEXTS}).json == close_to(tei.vectors(tmp_path, TEXTS))


def test_splade(load, tmp_path):
    tiny.encoder(tmp_path, "bert", "AutoModelForMaskedLM")
    model = load(tmp_path, image=image(), env={"POOLING": "splade"})
    logits = tei.outputs(tmp_path, "AutoModelForMaskedLM", zip(TEXTS[:2]))
    for found, each in zip(model({"inputs": TEXTS[:2]}).json, logits, strict=True):
        vector = np.zeros(30522)
        vector[[entry["index"] for entry in found]] = [entry["value"] for entry in found]
        assert np.abs(vector - each.relu().log1p().amax(0).numpy()).max() < 1e-4
        assert len(found) == np.count_nonzero(vector) < 30522
    assert model({"inputs": "a"}, path="/embed").status == 424


def test_a_reranker(load, tmp_path):
    model = load(tei.scorer(tmp_path, ["LABEL_0"]), image=image())
    texts = [*TEXTS, LONG]
    logits = tei.outputs(
        tmp_path, SCORES, [("Cats?", t) for t in texts], truncation=True, max_length=32
    )
    ranked = sorted(range(5), key=lambda index: -logits[index])
    body = {"query": "Cats?", "texts": texts, "truncate": True}
    assert model(body).json == close_to(
        [{"index": index, "score": float(logits[index].sigmoid())} for index in ranked]
    )
    assert model(body | {"raw_scores": True, "return_text": True}, path="/rerank").json == close_to(
        [{"index": n, "text": texts[n], "score": float(logits[n])} for n in ranked]
    )
    assert model({"query": "a", "texts": []}).status == 400
    assert model({"inputs": "a"}, path="/embed").status == 424


def test_a_classifier(load, tmp_path):
    labels = ["bad", "fair", "good"]
    model = load(tei.scorer(tmp_path, labels, "distilbert"), image=image())
    rows = [TEXTS[:1], TEXTS[:2], TEXTS[2:3]]
    expected = [
        [{"score": float(each.softmax(0)[n]), "label": labels[n]} for n in (-each).argsort()]
        for each in tei.outputs(tmp_path, SCORES, rows)
    ]
    assert model({"inputs": rows}).json == close_to(expected)
    for inputs, wanted in ((TEXTS[0], 0), (TEXTS[:1], 0), (TEXTS[:2], 1)):
        assert model({"inputs": inputs}).json == close_to(expected[wanted])
    assert [model({"inputs": bad}).status for bad in (TEXTS, [], [[]], [["a"], "b"])] == [422] * 4
    assert model({"query": "a", "texts": ["b"]}, path="/rerank").status == 424
    kind = model(method="GET", path="/info").json["model_type"]
    assert kind["classifier"]["label2id"] == {"bad": 0, "fair": 1, "good": 2}


def test_weights_that_would_be_random_are_refused(load, tmp_path):
    config = json.loads((tiny.encoder(tmp_path, "bert", "AutoModel") / "config.json").read_text())
    config["architectures"] = ["BertForSequenceClassification"]
    with pytest.raises(LoadError, match="such as classifier.bias"):
        load(write(tmp_path, {"config.json": json.dumps(config)}), image=image())


def test_files_as_windows_saves_them(load, tmp_path):
    model = tei.embedder(tmp_path / "wrapped")
    expected = tei.vectors(model, TEXTS)
    for path in list(model.rglob("*.json")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    found = load(tmp_path, image=image(), accelerate=False)({"inputs": TEXTS})
    assert found.json == close_to(expected)


@pytest.fixture(scope="module")
def tokenizer(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@given(st.integers(0, 20), st.none() | st.integers(0, 20), st.integers(5, 16), st.booleans())
def test_truncation_is_the_tokenizers_own(tokenizer, first, second, most, keeps_end):
    from rehost.handlers.contracts.tei.tokenizing import truncated

    counts = [first] if second is None else [first, second]
    texts = [" ".join(map(str, range(count))) for count in counts]
    tokenizer.no_truncation()
    whole = tokenizer.encode(*texts)
    tokenizer.enable_truncation(most, direction="left" if keeps_end else "right")
    if len(whole) > most:
        kept = truncated(whole.sequence_ids, most, keeps_end)
        assert [whole.ids[place] for place in kept] == tokenizer.encode(*texts).ids
