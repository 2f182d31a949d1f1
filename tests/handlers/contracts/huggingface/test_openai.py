"""What a worker answers on OpenAI's routes. The real client calls them in test_protocols.py."""

import base64
import json
import shutil

import numpy as np
import pytest
from rehost import sources
from support import close_to, tiny, write
from support.local import request

MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
GPT = "hf://distilbert/distilgpt2"
TEXTS = ["A cat.", "The quick brown fox jumps over the lazy dog, twice.", "é"]
EMBEDDING = {"env": {"HF_TASK": "feature-extraction"}}
EMBED, COMPLETE, CHAT = (
    {"path": f"/v1/{name}"} for name in ("embeddings", "completions", "chat/completions")
)


def events(answer):
    *sent, done = [each.removeprefix("data: ") for each in answer.text.split("\n\n") if each]
    assert (done, answer.content_type) == ("[DONE]", "text/event-stream")
    return list(map(json.loads, sent))


def test_embeddings_are_those_of_sentence_transformers(load):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(str(sources.fetch(MINILM, {}, 10**10)))
    expected, model = reference.encode(TEXTS).tolist(), load(MINILM, **EMBEDDING)
    ids = reference.tokenizer(TEXTS)["input_ids"]
    bodies = [{"input": TEXTS}, {"input": TEXTS[1], "encoding_format": "base64"}]
    texts, packed = (a.json for a in model.together([request(b, **EMBED) for b in bodies]))
    assert [each["embedding"] for each in texts["data"]] == close_to(expected)
    assert texts["usage"]["prompt_tokens"] == sum(map(len, ids))
    vector = np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4")
    assert vector.tolist() == close_to(expected[1])
    for body, message in [
        ({"input": "a", "dimensions": 8}, "'dimensions'"),
        ({"input": "word " * 300}, "302 tokens, and the model takes 256"),
        *(({"input": bad}, "input must be") for bad in ("", [], [[]], ["a", 1.5], {}, None)),
        # LangChain's default: "A cat." in OpenAI's tokens, which are all in this vocabulary too.
        *(
            ({"input": tokens}, "check_embedding_ctx_length=False")
            for tokens in ([[32, 8415, 13]], [32, 8415, 13], ["a", [32]])
        ),
    ]:
        refused = model(body, **EMBED)
        assert (refused.status, message in refused.text) == (400, True), body
    assert "needs a model with the task text-generation" in model({"prompt": "a"}, **COMPLETE).text


@pytest.mark.parametrize("pooling", [None, "cls", "max", "lasttoken", ("mean", "cls")])
def test_each_pooling(load, tmp_path, pooling):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(str(tiny.encoder(tmp_path / "bare", "bert", "AutoModel")))
    if pooling:
        reference[1] = type(reference[1])(32, pooling)
        reference.save(str(tmp_path / "pooled"))
    found = load(tmp_path / ("pooled" if pooling else "bare"), **EMBEDDING)(
        {"input": TEXTS}, **EMBED
    )
    assert [each["embedding"] for each in found.json["data"]] == close_to(
        reference.encode(TEXTS).tolist()
    )


def test_a_module_that_is_not_applied_is_refused(load, tmp_path):
    modules = json.dumps([{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}])
    write(tiny.encoder(tmp_path, "bert", "AutoModel"), {"modules.json": modules})
    assert "the module Dense" in load(tmp_path, **EMBEDDING)({"input": "a"}, **EMBED).text


def test_a_script_is_not_bypassed(load, tmp_path):
    write(
        tiny.encoder(tmp_path, "bert", "AutoModel"),
        {"code/inference.py": "def output_fn(p, a): return '1'"},
    )
    refused = load(tmp_path, **EMBEDDING)({"input": "a"}, **EMBED)
    assert (refused.status, "under the default hooks" in refused.text) == (404, True)


def test_completions(load):
    import transformers

    model, prompt = load(GPT), "The capital of France is"
    stock = transformers.pipeline("text-generation", str(sources.fetch(GPT, {}, 10**10)))
    expected = stock(prompt, max_new_tokens=12, do_sample=False)[0]["generated_text"][len(prompt) :]
    greedy = {"prompt": prompt, "temperature": 0, "max_tokens": 12}
    stop = expected[14:20]
    cut = expected[: expected.index(stop)]
    for more, text, ending in [
        ({}, expected, "length"),
        ({"stop": ["never", stop]}, cut, "stop"),
        ({"stop": expected[-2:] + "never"}, expected, "length"),
        ({"echo": True}, prompt + expected, "length"),
        ({"temperature": 1, "top_p": 0}, expected, "length"),
        ({"temperature": 1e-9, "presence_penalty": 0, "user": "u"}, expected, "length"),
    ]:
        (whole,) = model(greedy | more, **COMPLETE).json["choices"]
        assert (whole["text"], whole["finish_reason"]) == (text, ending)
        parts = [
            e["choices"][0] for e in events(model(greedy | more | {"stream": True}, **COMPLETE))
        ]
        assert "".join(part["text"] for part in parts) == text
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [ending]
    assert model(greedy, **COMPLETE).json["usage"] == {
        "prompt_tokens": 5,
        "completion_tokens": 12,
        "total_tokens": 17,
    }

    scored = model(greedy | {"logprobs": 1}, **COMPLETE).json["choices"][0]["logprobs"]
    assert ("".join(scored["tokens"]), scored["text_offset"][0]) == (expected, 0)
    assert scored["top_logprobs"][0] == {scored["tokens"][0]: scored["token_logprobs"][0]}

    # Each of these tokens holds part of a character, so several have the same text.
    drawn = {"prompt": "😀🎉😀🎉😀", "seed": 4, "temperature": 2, "max_tokens": 4, "logprobs": 2}
    scored = model(drawn, **COMPLETE).json["choices"][0]["logprobs"]
    found = [top[text] for text, top in zip(scored["tokens"], scored["top_logprobs"], strict=True)]
    assert found == scored["token_logprobs"]

    seeded = [{"prompt": prompt, "seed": seed, "n": 2, "max_tokens": 8} for seed in (1, 2, 1)]
    alone = [[c["text"] for c in model(body, **COMPLETE).json["choices"]] for body in seeded]
    assert (alone[0], len({*alone[0], *alone[1]})) == (alone[2], 4)
    together = model.together([request(body, **COMPLETE) for body in [*seeded, greedy, greedy]])
    assert [[c["text"] for c in each.json["choices"]] for each in together] == [
        *alone,
        [expected],
        [expected],
    ]

    for more, message in [
        ({"prompt": [32, 8415]}, "prompt holds token ids"),
        ({"prompt": [[32, 8415]]}, "prompt holds token ids"),
        ({"logprobs": 21}, "logprobs must be"),
        ({"logit_bias": {"1": 1}}, "'logit_bias'"),
        ({"top_k": 3}, "'top_k'"),
        ({"max_tokens": 1024}, "context is 1024"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"stream_options": {"other": 1}}, "'other'"),
    ]:
        refused = model(greedy | more, **COMPLETE)
        assert (refused.status, message in refused.text) == (400, True), more
    assert (
        "no chat template" in model({"messages": [{"role": "user", "content": "Hi"}]}, **CHAT).text
    )


def test_chat_is_the_completion_of_its_template(load, tmp_path):
    folder = shutil.copytree(sources.fetch(GPT, {}, 10**10), tmp_path / "model")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    model = load(write(folder, {"chat_template.jinja": template}))
    options = {"temperature": 0, "max_tokens": 6}
    expected = model({"prompt": "system: Be kind. user: Hi assistant:", **options}, **COMPLETE).json
    messages = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    asked, text = {"messages": messages, **options}, expected["choices"][0]["text"]
    assert model(asked, **CHAT).json["choices"][0]["message"] == {
        "role": "assistant",
        "content": text,
    }
    *parts, last = events(
        model(asked | {"stream": True, "stream_options": {"include_usage": True}}, **CHAT)
    )
    deltas = [part["choices"][0]["delta"] for part in parts]
    assert (deltas[0]["role"], "".join(each["content"] for each in deltas)) == ("assistant", text)
    assert (last["choices"], last["usage"]) == ([], expected["usage"])
    for more in (
        {"tools": [{"type": "function"}]},
        {"response_format": {"type": "json_object"}},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"messages": [{"role": "tool", "content": "1"}]},
    ):
        assert model(asked | more, **CHAT).status == 400
