import json
import shutil

import boto3
import openai
import pytest
import transformers
from huggingface_hub import InferenceClient, constants
from hypothesis import given, settings
from hypothesis import strategies as st
from support import close_to, lmi, local, tgi, tiny, write
from support.over_http import over_http

PROMPT = "the cat sat"
HI = [{"role": "user", "content": "the dog"}]


def asking(stream=False, inputs=PROMPT, **parameters):
    return {"inputs": inputs, "parameters": {"max_new_tokens": 5, **parameters}, "stream": stream}


def text(model, **parameters):
    return model(asking(**parameters)).json["generated_text"]


def samples(model, **parameters):
    return len({text(model, seed=seed, **parameters) for seed in range(4)}) > 1


def refusal(answer, status=424):
    assert (answer.status, json.loads(answer.body)["code"]) == (status, status), answer.text
    return json.loads(answer.body)["error"]


def chat_ids(own):
    return own.tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_dict=False)


def test_rolling_batch_is_greedy_for_thirty_tokens_and_gives_details(serve, own):
    model = serve(31)
    assert model({"inputs": PROMPT}).json == {"generated_text": own.text(PROMPT, 30)}
    assert text(model, return_full_text=True) == PROMPT + own.text(PROMPT, 5)
    tokens = [{"id": n, "text": t, "log_prob": p} for n, t, p in own.tokens(PROMPT, 5)]
    details = {"finish_reason": "length", "generated_tokens": 5, "inputs": PROMPT}
    assert model(asking(details=True)).json["details"] == close_to(details | {"tokens": tokens})
    assert lmi.lines(model(asking(True, details=True))) == close_to(
        [
            *({"token": each} for each in tokens[:-1]),
            {"token": tokens[-1], "generated_text": own.text(PROMPT, 5), "details": details},
        ]
    )
    more = model(asking(details=True, decoder_input_details=True, top_n_tokens=2)).json["details"]
    assert [each["id"] for each in more["prefill"]] == own.tokenizer.encode(PROMPT)
    assert [(len(top), top[0]) for top in more["top_tokens"]] == [(2, t) for t in more["tokens"]]
    # It ends where the context does.
    assert (
        model(asking(max_new_tokens=10**6, details=True)).json["details"]["generated_tokens"] == 124
    )
    assert text(model, repetition_penalty=1.5) == own.text(PROMPT, 5, repetition_penalty=1.5)
    assert text(model, logit_bias={"5": 100}, max_new_tokens=2, watermark=True) == " cat cat"
    best = model(asking(do_sample=True, best_of=3, seed=1)).json["details"]
    scores = [sum(t["log_prob"] for t in s["tokens"]) for s in [best, *best["best_of_sequences"]]]
    assert scores == sorted(set(scores), reverse=True) and len(scores) == 3


def test_a_stop_stays_in_the_text_or_not_as_each_mode_had_it(serve, own):
    first, second = (word for _, word, _ in own.tokens(PROMPT, 2))
    stop = first[-1] + second[:2]  # It starts in one token, and ends within the next.
    found = serve(31)(asking(stop_sequences=[stop], details=True)).json
    assert (found["generated_text"], found["details"]["finish_reason"]) == (
        first + second,
        "eos_token",
    )
    assert text(serve(28, rolling_batch="vllm"), stop=stop) == first[:-1]
    model = serve(36)
    found = model(asking(do_sample=False, stop=[stop], details=True)).json
    assert (found["generated_text"], found["details"]["finish_reason"]) == (first[:-1], stop)
    assert text(model, do_sample=False, stop_sequences=[stop]) == own.text(PROMPT, 5)
    assert text(model, do_sample=False, stop_token_ids=[own.tokens(PROMPT, 2)[1][0]]) == first


@pytest.mark.parametrize(
    ("release", "options", "plainly", "with_temperature"),
    [(31, {}, False, False), (33, {}, False, True), (36, {}, True, True), (26, {"rolling_batch": "vllm"}, True, True)],
)  # fmt: skip
def test_what_makes_a_release_sample(serve, release, options, plainly, with_temperature):
    model = serve(release, **options)
    assert (samples(model), samples(model, temperature=2)) == (plainly, with_temperature)
    assert samples(model, do_sample=True)
    assert text(model, do_sample=True, seed=3) == text(model, do_sample=True, seed=3)


def test_with_no_image_a_request_on_which_the_releases_differ_is_refused(serve, own):
    model = serve(None, rolling_batch="vllm")
    assert text(model) == own.text(PROMPT, 5)
    assert "Send do_sample" in refusal(model(asking(temperature=0.5)))
    assert "`image`" in refusal(model({"messages": HI}))


def test_tgi_compat_and_the_output_formatter(serve, own):
    model = serve(31, tgi_compat="true")
    (found,) = model(asking()).json
    assert found["details"]["tokens"][0].keys() == {"id", "text", "logprob"}
    assert tgi.events(model(asking(True)))[-1]["generated_text"] == own.text(PROMPT, 5)
    assert model(asking(output_formatter="none")).text == own.text(PROMPT, 5)
    assert len(lmi.lines(serve(31, output_formatter="jsonlines")(asking()))) == 5


def test_the_first_releases_of_rolling_batch(serve, own):
    tokens = own.tokens(PROMPT, 5)
    model = serve(23, rolling_batch="lmi-dist", engine="MPI", output_formatter="jsonlines")
    assert lmi.lines(model(asking())) == [{"outputs": [word]} for _, word, _ in tokens]
    assert "do_sample: true" in refusal(model(asking(top_p=0.5)))
    model = serve(26, rolling_batch="auto")
    assert model(asking(True, details=True)).json["details"].keys() == {"finish_reason", "tokens"}
    for key, value in {
        "do_sample": True,
        "decoding_strategy": "beam",
        "cached_prompt": "a",
    }.items():
        assert f"scheduler, whose answer to {key}" in refusal(model(asking(**{key: value})))
    assert lmi.lines(serve(27)(asking(True)))[0]["token"]["id"] == [tokens[0][0]]


def test_the_first_lmi_dist_reads_a_prompts_last_thousand_tokens(serve, own, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy")
    tgi.edit(folder / "config.json", max_position_embeddings=1024)
    long = "a dog " * 600
    model = serve(23, folder, rolling_batch="lmi-dist")
    assert text(model, inputs=long) == own.text(own.tokenizer.encode(long)[-1000:], 5)


def test_the_tokenizers_end_token_counts_and_the_configs_from_0_28(serve, own, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy")
    (_, first, _), (second, word, _), (_, third, _) = own.tokens(PROMPT, 3)
    tgi.edit(folder / "tokenizer_config.json", eos_token=third.replace(" ", "▁"))
    assert text(serve(31, folder)) == text(serve(36, folder), temperature=0) == first + word
    tgi.edit(folder / "generation_config.json", eos_token_id=[2, second])
    for release, count in {27: 3, 28: 2}.items():
        found = serve(release, folder)(asking(details=True)).json["details"]
        assert (found["finish_reason"], found["generated_tokens"]) == ("eos_token", count)
    # The scheduler left the end token in the text.
    assert text(serve(26, folder, rolling_batch="scheduler")) == first + word + third


def test_chat_under_rolling_batch(serve, own):
    asked = {"messages": HI, "temperature": 0}
    # LMI's own code started the text with a second <s>, and stopped at 30 tokens.
    (choice,) = serve(31)(asked).json["choices"]
    assert choice["message"]["content"] == own.text([1, *chat_ids(own)], 30)
    (choice,) = serve(28)(asked).json["choices"]
    assert choice["message"]["content"] == own.text([1, *chat_ids(own)[:-1]], 30)
    model = serve(33, max_model_len="48")
    found = model(asked).json
    assert found["choices"][0]["message"]["content"] == own.text(
        chat_ids(own), 48 - len(chat_ids(own))
    )
    assert "model" not in found
    events = lmi.lines(model(asked | {"stream": True, "max_tokens": 5}))
    assert "".join(e["choices"][0]["delta"]["content"] for e in events) == own.text(
        chat_ids(own), 5
    )
    assert "tools" in refusal(model(asked | {"tools": [{"type": "function"}]}))


def test_async_mode(serve, own, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy")
    tgi.edit(folder / "generation_config.json", do_sample=True, top_k=1, no_repeat_ngram_size=1)
    write(folder, {"mine.jinja": "{{ messages[0].content }} {{ word }}"})
    model = serve(36, folder, chat_template="mine.jinja", served_model_name="ours")
    # vLLM takes the model's top_k, and not its other key.
    assert model({"inputs": PROMPT}).json == {"generated_text": own.text(PROMPT, 30)}
    assert samples(model, top_k=-1)
    tokens = own.tokens(PROMPT, 5)
    assert model(asking(details=True, seed=7)).json["details"] == close_to(
        {
            "finish_reason": None, "generated_tokens": 5, "seed": 7, "prefill": [],
            "tokens": [{"id": n, "text": t.strip(" "), "logprob": p} for n, t, p in tokens],
        }
    )  # fmt: skip
    *_, before, last = lmi.lines(model(asking(True, details=True, return_full_text=True)))
    assert (before["generated_text"], before["details"]) == (None, None)
    assert last["generated_text"] == PROMPT + own.text(PROMPT, 5)
    assert last["details"] == {"finish_reason": "length", "seed": None, "generated_tokens": 6, "input_length": 4}  # fmt: skip
    assert text(model, truncate=2) == own.text(own.tokenizer.encode(PROMPT)[-2:], 5)
    found = model({"prompt": PROMPT}).json
    assert (found["model"], found["choices"][0]["text"]) == ("ours", own.text(PROMPT, 16))
    chat = {"messages": HI, "max_tokens": 5, "chat_template_kwargs": {"word": "ran"}}
    said = model(chat).json["choices"][0]["message"]["content"]
    assert said == own.text(own.tokenizer.encode("the dog ran")[1:], 5)
    assert "context is 128" in refusal(model(asking(max_new_tokens=200)), 400)
    assert "guided_json" in refusal(model(asking(guided_json={"type": "object"})), 400)
    assert "`messages`" in refusal(model({"text": "a"}))


def test_a_bad_request_fails_alone(serve, own):
    bodies = [
        asking(), b"{", asking(inputs=""), asking(inputs="w1 " * 200), asking(top_p=0), [1],
        asking(num_beams=2), asking(inputs="\ud800"), asking() | {"adapters": "a"}, asking(inputs="a dog"),
    ]  # fmt: skip
    first, *bad, last = serve(31).together(list(map(local.request, bodies)))
    assert all(map(refusal, bad))
    assert [each.json["generated_text"] for each in (first, last)] == [own.text(p, 5) for p in (PROMPT, "a dog")]  # fmt: skip


KEYS = """
    best_of decoder_input_details details do_sample frequency_penalty ignore_eos logit_bias logprobs
    max_new_tokens max_tokens min_p min_tokens n output_formatter presence_penalty seed stop
    repetition_penalty return_full_text skip_special_tokens stop_sequences stop_token_ids
    temperature top_k top_n_tokens top_p truncate truncate_prompt_tokens
"""
VALUES = [None, True, -1, 0, 2, 0.5, 1e300, float("nan"), "", "a", [], [3], [10**9], ["a"], {"9999": 1}]  # fmt: skip


@pytest.mark.parametrize("release", [31, 36])
def test_no_parameter_is_the_servers_fault(serve, release, caplog):
    model = serve(release)

    @settings(max_examples=80, deadline=None, derandomize=True, database=None)
    @given(
        st.dictionaries(st.sampled_from(KEYS.split()), st.sampled_from(VALUES), max_size=3),
        st.booleans(),
    )
    def check(parameters, streams):
        answer = model(asking(streams, **{"max_new_tokens": 2} | parameters))
        assert answer.status in (200, 400, 424) and not answer.broken
        assert not [record for record in caplog.records if record.levelname == "ERROR"]

    check()


def test_the_real_clients(serve, own, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    expected = own.text(PROMPT, 5)
    with over_http(serve(33, tgi_compat="true")) as url:
        hub = InferenceClient(f"{url}/m", token="unused")
        assert hub.text_generation(PROMPT, max_new_tokens=5) == expected
        assert "".join(hub.text_generation(PROMPT, max_new_tokens=5, stream=True)) == expected
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        asked = {"model": "m", "max_tokens": 5, "temperature": 0}
        assert client.completions.create(prompt=PROMPT, **asked).choices[0].text == expected
        chunks = client.chat.completions.create(messages=HI, stream=True, **asked)
        assert "".join(c.choices[0].delta.content for c in chunks) == own.text(chat_ids(own), 5)
        with pytest.raises(openai.BadRequestError, match="top_p"):
            client.completions.create(prompt=PROMPT, top_p=2, **asked)

        runtime = boto3.client("sagemaker-runtime", endpoint_url=url)
        call = {"EndpointName": "m", "ContentType": "application/json"}
        body = json.dumps(asking(True, output_formatter="jsonlines"))
        parts = runtime.invoke_endpoint_with_response_stream(Body=body, **call)["Body"]
        lines = b"".join(part["PayloadPart"]["Bytes"] for part in parts).splitlines()
        assert "".join(json.loads(line)["token"]["text"] for line in lines) == expected
        with pytest.raises(runtime.exceptions.ModelError) as caught:
            runtime.invoke_endpoint(Body="{}", **call)
        assert caught.value.response["OriginalStatusCode"] == 424


def test_without_rolling_batch_text_comes_from_generate_with_its_prompt(serve, own):
    model = serve(31, rolling_batch="disable")
    assert model({"inputs": PROMPT}).json == [{"generated_text": PROMPT + own.text(PROMPT, 16)}]
    found = model(asking(inputs=[PROMPT, "a"])).json
    assert found == [{"generated_text": each + own.text(each, 5)} for each in (PROMPT, "a")]
    assert "context is 128" in refusal(model(asking(max_new_tokens=10**9)))
    assert "1024 texts" in refusal(model(asking(num_beams=10**6)))
    for key in ("custom_generate", "trust_remote_code", "max_cache_len"):
        assert f"cannot honour '{key}'" in refusal(model(asking(**{key: 1})))
    assert "not valid JSON" in refusal(model(b"{"))
    later = serve(33, rolling_batch="disable")
    assert later(PROMPT, "text/plain").json == [{"generated_text": PROMPT + own.text(PROMPT, 20)}]
    assert "max_new_tokens" in refusal(serve(None, rolling_batch="disable")({"inputs": PROMPT}))


def test_a_pipeline_has_the_defaults_of_its_images_transformers(serve, own, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy")
    tgi.edit(folder / "config.json", task_specific_params={"text-generation": {"max_length": 6}})
    for release, count in {28: 2, 31: 16}.items():
        found = serve(release, folder, rolling_batch="disable")({"inputs": PROMPT}).json
        assert found == [{"generated_text": PROMPT + own.text(PROMPT, count)}]

    config = transformers.T5Config(
        vocab_size=len(own.tokenizer), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2,
        decoder_start_token_id=0, eos_token_id=None, initializer_factor=3.0,
    )  # fmt: skip
    transformers.set_seed(0)
    t5 = transformers.T5ForConditionalGeneration(config).eval()
    for part in (t5, own.tokenizer):
        part.save_pretrained(tmp_path / "t5")
    ids = own.tokenizer(PROMPT, return_tensors="pt").input_ids
    for release, sent, usual in [
        (23, {}, {"max_length": 20}),
        (34, {"max_new_tokens": 5}, {"num_beams": 4}),
    ]:
        model = serve(release, tmp_path / "t5", rolling_batch="disable")
        expected = own.tokenizer.decode(
            t5.generate(ids, **sent, **usual)[0], skip_special_tokens=True
        )
        assert model({"inputs": PROMPT, "parameters": sent}).json == [{"generated_text": expected}]
    assert "num_beams" in refusal(serve(None, tmp_path / "t5", rolling_batch="disable")(asking()))


def test_enable_streaming(serve, own):
    words = [{"outputs": [word.strip(" ")]} for _, word, _ in own.tokens(PROMPT, 5)]
    assert lmi.lines(serve(23, enable_streaming="true")(asking())) == words
    model = serve(23, enable_streaming="huggingface")
    assert lmi.lines(model(asking())) == [{"outputs": [PROMPT]}, *words]
    assert "cannot honour" in refusal(model(asking(trust_remote_code=True)))


def test_a_model_that_generates_no_text_gets_a_pipeline(serve, tmp_path):
    folder = tiny.encoder(tmp_path, "bert", "AutoModelForSequenceClassification")
    expected = transformers.pipeline("text-classification", str(folder))(["good", "bad film"])
    model = serve(36, folder)
    assert model({"inputs": ["good", "bad film"]}).json == close_to(expected)
    assert model("inputs\ngood\n", "text/csv").json == close_to(expected[:1])
    bodies = [{"inputs": "good"}, {"inputs": 3}, {"inputs": "bad film"}]
    good, bad, other = model.together(list(map(local.request, bodies)))
    assert refusal(bad) and good.json + other.json == close_to(expected)
