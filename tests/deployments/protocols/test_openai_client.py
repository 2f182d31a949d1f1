import openai
import pytest
from support import close_to, tiny, write
from support.cluster import model

pytestmark = pytest.mark.ray

APP = """
import json, flask
app = flask.Flask(__name__)
app.get("/ping")(lambda: "")
@app.post("/v1/chat/completions")
def chat():
    asked = flask.request.json
    if "tools" in asked: return {"error": {"message": "its own", "code": "mine"}}, 422
    def events():
        yield "data: " + json.dumps({"choices": [{"delta": {"content": asked["model"]}}]}) + "\\n\\n"
        if asked.get("user"): raise RuntimeError("midway")
    return flask.Response(events(), mimetype="text/event-stream")
"""
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def client(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("openai")
    write(
        tiny.generator(folder / "chat", "gpt2"),
        {"chat_template.jinja": "{{ messages[0].content }}"},
    )
    with cluster.serving(
        model(
            "minilm",
            "hf://sentence-transformers/all-MiniLM-L6-v2",
            env={"HF_TASK": "feature-extraction"},
        ),
        model("chat", folder / "chat", max_body_mb=0.01),
        model("passed", write(folder / "app", {"main.py": APP}), app="main:app"),
    ):
        yield openai.OpenAI(
            base_url=f"http://127.0.0.1:{cluster.port}/v1", api_key="any", max_retries=0
        )


def test_models_and_embeddings(client):
    assert {"minilm", "chat", "passed"} <= {each.id for each in client.models.list()}
    assert client.models.retrieve("chat").id == "chat"
    on_the_hub = "sentence-transformers/all-MiniLM-L6-v2"
    assert client.models.retrieve(on_the_hub).id == on_the_hub
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("sentence-transformers/another")
    packed = client.embeddings.create(model="minilm", input=["a cat", "a dog"]).data
    plain = client.embeddings.create(
        model="sentence-transformers/all-MiniLM-L6-v2", input="a dog", encoding_format="float"
    )
    assert (len(packed[0].embedding), packed[1].embedding) == (
        384,
        close_to(plain.data[0].embedding),
    )


def test_completions_and_chat_whole_and_streamed(client):
    options = {"model": "chat", "max_tokens": 5, "seed": 1}
    text = client.completions.create(prompt="Hi", **options).choices[0].text
    assert (
        client.chat.completions.create(messages=HI, **options).choices[0].message.content
        == text
        != ""
    )
    assert (
        "".join(
            e.choices[0].text
            for e in client.completions.create(prompt="Hi", stream=True, **options)
        )
        == text
    )
    with client.chat.completions.stream(messages=HI, **options) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == text


def test_an_application_gets_the_call_as_it_is(client):
    (chunk,) = client.chat.completions.create(model="passed", messages=HI, stream=True)
    assert chunk.choices[0].delta.content == "passed"
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        client.chat.completions.create(model="passed", messages=HI, tools=[])
    assert caught.value.code == "mine"
    with pytest.raises(openai.APIError, match="midway"):
        list(client.chat.completions.create(model="passed", messages=HI, stream=True, user="fails"))


@pytest.mark.parametrize(
    ("more", "status", "message"),
    [
        ({"model": "chap"}, 404, "Did you mean 'chat'"),
        ({"model": "puppet"}, 404, "under the default hooks"),
        ({"logprobs": 2, "echo": True}, 400, "cannot honour 'echo'"),
        ({"prompt": "a" * 20_000}, 413, "max_body_mb"),
    ],
)
def test_errors_have_the_shape_that_the_client_knows(client, more, status, message):
    with pytest.raises(openai.APIStatusError) as caught:
        client.completions.create(**{"model": "chat", "prompt": "Hi"} | more)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
    assert message in caught.value.body["message"]
