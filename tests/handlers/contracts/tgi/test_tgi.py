import json
import shutil

import boto3
import openai
import pytest
import torch
from huggingface_hub import InferenceClient, constants
from huggingface_hub.errors import ValidationError
from hypothesis import given, settings
from hypothesis import strategies as st
from rehost.configs import LoadError
from rehost.handlers.contracts.tgi import bodies
from support import close_to, local, tar, tgi, write
from support.over_http import over_http

PROMPT = "the cat sat"
HI = [{"role": "user", "content": "the dog"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def own(llama):
    return tgi.Reference(llama)


def asking(inputs=PROMPT, stream=False, **parameters):
    return {"inputs": inputs, "parameters": {"max_new_tokens": 5, **parameters}, "stream": stream}


def details(model, inputs=PROMPT, **parameters):
    return model(asking(inputs, details=True, **parameters)).json[0]["details"]


def ids_of(tokens):
    return [token["id"] for token in tokens]


def prompt_ids(model, inputs, **parameters):
    return ids_of(details(model, inputs, decoder_input_details=True, **parameters)["prefill"])


def says_second(folder, own, token):
    """Swaps two entries of the vocabulary, so that the text's second token is this one."""
    words = json.loads((folder / "tokenizer.json").read_text())["model"]
    usual, ids = own.tokenizer.convert_ids_to_tokens(own.steps(PROMPT, 2)[0][1]), words["vocab"]
    ids[usual], ids[token] = ids[token], ids[usual]
    tgi.edit(folder / "tokenizer.json", model=words)
    return folder


def refusal(answer, status=422):
    assert answer.status == status, answer.text
    return json.loads(answer.body)["error"]


def test_greedy_text_and_details_are_the_models_own(serve, own):
    model, text = serve(), own.text(PROMPT, 5)
    assert text.startswith(" ")
    assert model(asking()).json == [{"generated_text": PROMPT + text}]
    assert model(asking(return_full_text=False)).json == [{"generated_text": text}]
    assert model(asking(), path="/generate").json == {"generated_text": text}
    assert model(asking()).headers == {"x-prompt-tokens": "4", "x-generated-tokens": "5"}

    ids, logprobs = own.steps(PROMPT, 5, repetition_penalty=1.7)
    found = details(model, repetition_penalty=1.7, top_n_tokens=2, decoder_input_details=True)

    def token(number, scores):
        text = own.tokenizer.convert_ids_to_tokens(number).replace("▁", " ")
        return {"id": number, "text": text, "logprob": float(scores[number]), "special": False}

    assert found["tokens"] == close_to(list(map(token, ids, logprobs)))
    assert [ids_of(top) for top in found["top_tokens"]] == [
        scores.topk(2).indices.tolist() for scores in logprobs
    ]
    assert found.items() >= {"finish_reason": "length", "generated_tokens": 5, "seed": None}.items()
    prompt = own.tokenizer.encode(PROMPT)
    scores = own.model(torch.tensor([prompt])).logits[0].log_softmax(1).detach()
    expected = [None, *(float(scores[place, each]) for place, each in enumerate(prompt[1:]))]
    assert [each["logprob"] for each in found["prefill"]] == close_to(expected)


def test_the_generation_config_has_no_say(serve, own, copy):
    tgi.edit(copy / "generation_config.json", do_sample=True, top_k=1, repetition_penalty=9.0)
    model = serve(source=copy)
    assert ids_of(details(model, max_new_tokens=30)["tokens"]) == own.steps(PROMPT, 30)[0]
    assert details(model, do_sample=True, seed=1)["tokens"][0]["logprob"] < 0


@pytest.mark.parametrize(
    ("version", "length", "echoes", "samples"),
    [
        ("0.8.2", 20, False, False),
        ("1.2.0", 36, False, False),
        ("1.4.0", 100, False, True),
        ("2.0.1", 100, True, True),
        ("3.2.3", 36, True, True),
    ],
)
def test_each_release_has_its_defaults(serve, own, version, length, echoes, samples):
    model = serve(version, MAX_INPUT_LENGTH="10", MAX_TOTAL_TOKENS=str(max(40, length + 4)))
    text = own.text(PROMPT, length)
    expected = PROMPT * echoes + (text.lstrip(" ") if version < "1.1" else text)
    assert model({"inputs": PROMPT, "parameters": {}}).json == [{"generated_text": expected}]
    assert (model({"inputs": PROMPT}).json != [{"generated_text": expected}]) == samples


@pytest.mark.parametrize("image", [None, tgi.image("9.0.0"), "huggingface-pytorch-tgi-inference:x"])
def test_without_a_known_release_only_what_all_agree_on_is_answered(load, llama, own, image):
    model = load(llama, image=image, env={"MAX_TOTAL_TOKENS": "128", "OMP_NUM_THREADS": "1"})
    assert model(asking()).json == [{"generated_text": PROMPT + own.text(PROMPT, 5)}]
    assert "`max_new_tokens`" in refusal(model({"inputs": PROMPT}))
    assert "Set `image`" in refusal(model({"messages": HI, "max_tokens": 2}))
    assert "Set `image`" in refusal(model(asking("<s> the")))


def test_a_list_of_end_tokens_counts_from_the_release_that_reads_it(serve, load, own, copy):
    second = own.steps(PROMPT, 2)[0][1]
    tgi.edit(copy / "generation_config.json", eos_token_id=[2, second])
    assert details(serve("2.0.1", copy))["generated_tokens"] == 5
    model = serve("2.0.2", copy)
    assert details(model).items() >= {"finish_reason": "eos_token", "generated_tokens": 2}.items()
    assert details(model, max_new_tokens=2)["finish_reason"] == "length"
    asked = {"prompt": PROMPT, "temperature": 0}
    assert model(asked, path=COMPLETIONS).json["choices"][0]["finish_reason"] == "eos_token"
    assert serve("2.4.0", copy)(asked).json["choices"][0]["finish_reason"] == "stop"
    with pytest.raises(LoadError, match="end tokens.*Set `image`"):
        load(copy, contract="tgi")


def test_a_stop_counts_at_a_tokens_end_and_stays_in_the_text(serve, own, copy):
    model, text = serve(), own.text(PROMPT, 3)
    (reply,) = model(asking(stop=["none", text[1:]], details=True)).json
    assert reply["generated_text"] == PROMPT + text
    assert reply["details"]["finish_reason"] == "stop_sequence"
    assert details(model, stop=[text[:-1]])["generated_tokens"] == 5
    assert details(model, stop=[text], max_new_tokens=3)["finish_reason"] == "length"
    # The token ".\n" ends the text for the stop ".", as the `$` of TGI's pattern has it.
    assert details(serve(source=says_second(copy, own, ".\n")), stop=["."])["generated_tokens"] == 2


def test_spaces_are_cleaned_up_if_the_tokenizer_asks(serve, own, copy):
    asked, start = asking(max_new_tokens=2), PROMPT + own.text(PROMPT, 1)
    says_second(copy, own, "▁?")
    assert serve(source=copy)(asked).json == [{"generated_text": f"{start} ?"}]
    tgi.edit(copy / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    assert serve(source=copy)(asked).json == [{"generated_text": f"{start}?"}]


@pytest.mark.parametrize(("version", "starts"), [("1.4.5", 2), ("2.0.1", 1), ("3.0.1", 2)])
def test_a_prompts_tokens(serve, own, version, starts):
    model, encode = serve(version, MAX_INPUT_LENGTH="6"), own.tokenizer.encode
    assert prompt_ids(model, "a dog ran far and " + PROMPT, truncate=3) == encode("cat sat")
    assert prompt_ids(model, "<s> the").count(1) == starts
    assert refusal(model(asking("a " * 6 + "a"))).endswith("less than 6 tokens. Given: 8")


def test_sampling_seeds_and_best_of(serve, own):
    model = serve()
    for key, value in {"do_sample": True, "temperature": 2, "top_k": 9, "typical_p": 0.9}.items():
        first = details(model, max_new_tokens=20, **{key: value})
        assert first["seed"] is not None
        assert details(model, max_new_tokens=20, seed=first["seed"], **{key: value}) == first
    assert details(model, temperature=1, seed=3)["seed"] is None
    for narrow in ({"top_k": 1}, {"top_p": 1e-9}):
        tokens = details(model, **narrow)["tokens"]
        assert ids_of(tokens) == own.steps(PROMPT, 5)[0]
        assert {token["logprob"] for token in tokens} == {0}

    for _ in range(5):
        best = details(model, best_of=2, temperature=3)
        (other,) = best["best_of_sequences"]
        means = [sum(t["logprob"] for t in s["tokens"]) / len(s["tokens"]) for s in (best, other)]
        assert means[0] >= means[1] and best["seed"] != other["seed"]


@pytest.mark.parametrize(
    ("version", "start"), [("1.1.0", 'data:{"token'), ("3.0.1", 'data: {"ind')]
)
def test_a_stream_has_an_event_for_each_token(serve, version, start):
    model = serve(version)
    (whole,) = model(asking(details=True)).json
    answer = model(asking(stream=True, details=True))
    *earlier, last = events = tgi.events(answer)
    assert answer.text.startswith(start)
    assert [each["token"] for each in events] == close_to(whole["details"]["tokens"])
    assert {(each["generated_text"], each["details"]) for each in earlier} == {(None, None)}
    assert last["generated_text"] == whole["generated_text"]
    summary = {"finish_reason": "length", "generated_tokens": 5, "seed": None}
    assert last["details"] == summary | ({"input_length": 4} if version > "3" else {})
    assert tgi.events(model(asking(), path="/generate_stream"))[-1]["details"] is None
    for key, value in {"best_of": 2, "decoder_input_details": True, "top_p": 1}.items():
        (event,) = tgi.events(model(asking(stream=True, **{key: value})))
        assert event["error_type"] == "validation" and key in event["error"]


def test_callers_get_their_own_answers_together_and_too_many_are_refused(serve):
    model = serve(MAX_CONCURRENT_REQUESTS="3")
    asked = [
        asking(details=True, max_new_tokens=9),
        asking(top_k=0),
        asking("a dog", details=True, seed=4, temperature=2, repetition_penalty=1.3),
        asking("far", stream=True),
    ]
    alone = [model(each) for each in asked]
    *answers, refused = model.together([local.request(each) for each in [*asked, asking()]])
    assert [each.status for each in answers] == [200, 422, 200, 200]
    assert [answers[0].json, answers[2].json] == close_to([alone[0].json, alone[2].json])
    assert tgi.events(answers[3]) == close_to(tgi.events(alone[3]))
    assert refusal(refused, 429) == "Model is overloaded"
    assert model(asking()).status == 200


def test_a_failure_of_the_model_is_424_or_an_event(serve):
    model = serve()

    def fail(*_):
        raise RuntimeError("broken")

    model.handler.engine.model.lm_head.register_forward_hook(fail)
    error = "Request failed during generation: RuntimeError: broken"
    assert refusal(model(asking()), 424) == error
    assert tgi.events(model(asking(stream=True))) == [{"error": error, "error_type": "generation"}]


@pytest.mark.parametrize(("version", "starts"), [("1.4.5", 2), ("2.0.2", 1), ("3.0.1", 1)])
def test_chat(serve, own, version, starts):
    model = serve(version, MESSAGES_API_ENABLED="true")
    # TGI keeps the line break that follows a block of the template.
    text = "<s>\nuser the dog </s>assistant"
    prompt = [1] * (starts - 1) + own.tokenizer.encode(text, add_special_tokens=False)
    assert model({"messages": HI}, path="/chat_tokenize").json["templated_text"] == text
    asked = {"messages": HI, "max_tokens": 4, "top_p": 1e-9}
    reply = model(asked).json
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": own.text(prompt, 4)}
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert (tgi.events(model(asked | {"stream": True}))[-1] == "[DONE]") == (version > "3")
    assert model({**asked, "temperature": 0}).status == (422 if version < "2" else 200)
    assert model(asking()).status == (200 if version > "3" else 422)


def test_chats_other_rules(serve, own, copy):
    model, asked = serve(), {"messages": HI, "max_tokens": 12, "temperature": 0, "logprobs": True}
    prompt = ids_of(model(asked, path="/chat_tokenize").json["tokenize_response"])
    (choice,) = model(asked | {"presence_penalty": 1, "top_logprobs": 3}).json["choices"]
    ids, logprobs = own.steps(prompt, 12, repetition_penalty=3.0)
    found = choice["logprobs"]["content"]
    assert [each["logprob"] for each in found] == close_to([s[n].item() for n, s in zip(ids, logprobs, strict=True)])  # fmt: skip
    assert len(found[0]["top_logprobs"]) == 3
    begun = {"messages": [*HI, {"role": "assistant", "content": [{"type": "text", "text": "w1"}]}]}
    assert model(begun, path="/chat_tokenize").json["templated_text"].endswith("</s>\nassistant w1")
    (event, _) = tgi.events(model(asked | {"stream": True, "top_p": 1}))
    assert "top_p" in event["error"]["message"]
    assert "MESSAGES_API_ENABLED" in serve("2.0.1")(asked).text

    dated = "{{ strftime_now('a') if strftime_now is defined else 'the' }}"
    write(copy, {"chat_template.jinja": dated})
    for version, text in {"3.0.1": "the", "3.1.1": "a"}.items():
        assert serve(version, copy)(asked, path="/chat_tokenize").json["templated_text"] == text
    (copy / "chat_template.jinja").unlink()
    assert refusal(serve(source=copy)(asked)) == "Template error: template not found"


def test_other_routes(serve):
    model = serve(MAX_INPUT_TOKENS="50")
    assert model({"inputs": "é cat"}, path="/tokenize").json[1:] == [
        {"id": 16, "text": "é", "start": 0, "stop": 2},
        {"id": 5, "text": " cat", "start": 2, "stop": 6},
    ]
    info = model(method="GET", path="/info").json
    assert info.items() >= {"max_input_tokens": 50, "max_total_tokens": 128}.items()
    assert model(method="GET", path="/v1/models").json["data"][0]["id"] == "/opt/ml/model"
    assert model(method="GET", path="/health").status == 200
    assert model(method="GET", path="/generate").status == 405


def test_the_real_clients(serve, own, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    text = own.text(PROMPT, 5)
    with over_http(serve()) as url:
        hub = InferenceClient(f"{url}/m", token="unused")
        assert hub.text_generation(PROMPT, max_new_tokens=5, return_full_text=False) == text
        assert "".join(hub.text_generation(PROMPT, max_new_tokens=5, stream=True)) == text
        found = hub.text_generation(PROMPT, max_new_tokens=5, details=True).details
        assert "".join(token.text for token in found.tokens) == text
        with pytest.raises(ValidationError, match="temperature"):
            hub.text_generation(PROMPT, temperature=0)
        with pytest.raises(ValidationError, match="temperature"):
            list(hub.text_generation(PROMPT, temperature=0, stream=True))
        chat = {"messages": HI, "max_tokens": 5, "temperature": 0}
        said = hub.chat_completion(**chat).choices[0].message.content

        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        *chunks, last = client.chat.completions.create(
            model="m", stream=True, stream_options={"include_usage": True}, **chat
        )
        assert "".join(each.choices[0].delta.content for each in chunks) == said
        assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 5)
        asked = {"model": "m", "prompt": ["a", PROMPT], "max_tokens": 5, "temperature": 0}
        texts = [each.text for each in client.completions.create(**asked).choices]
        assert texts == [own.text("a", 5), text]
        chunks = client.completions.create(stream=True, **asked)
        assert "".join(each.choices[0].text for each in chunks) == "".join(texts)
        with pytest.raises(openai.UnprocessableEntityError, match="batch size of 4") as caught:
            client.completions.create(**asked | {"prompt": ["a"] * 5})
        assert caught.value.body["message"].startswith("Number of prompts")

        runtime = boto3.client("sagemaker-runtime", endpoint_url=url)
        call = {"EndpointName": "m", "ContentType": "application/json"}
        reply = runtime.invoke_endpoint_with_response_stream(
            Body=json.dumps(asking(stream=True)), **call
        )
        lines = b"".join(part["PayloadPart"]["Bytes"] for part in reply["Body"]).splitlines()
        assert "".join(json.loads(line[5:])["token"]["text"] for line in lines if line) == text
        with pytest.raises(runtime.exceptions.ModelError) as caught:
            runtime.invoke_endpoint(Body=json.dumps(asking("")), **call)
        assert caught.value.response["OriginalStatusCode"] == 422


def test_jumpstart_goes_by_its_image_and_reads_an_s3_prefix(load, own, copy, s3):
    write(copy, {"code/inference.py": "raise SystemExit", "code/requirements.txt": "absent==9"})
    for path in filter(lambda path: path.is_file(), copy.rglob("*")):
        s3.upload_file(str(path), "models", f"jumpstart/{path.relative_to(copy)}")
    env = {
        "HF_MODEL_ID": "/opt/ml/model",
        "MAX_INPUT_LENGTH": "4095",
        "MAX_TOTAL_TOKENS": "4096",
        "MODEL_CACHE_ROOT": "/opt/ml/model",
        "SAGEMAKER_MODEL_SERVER_WORKERS": "4",
        "SAGEMAKER_PROGRAM": "inference.py",
        "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/model/code",
        "SM_NUM_GPUS": "8",
    }
    args = {"image": tgi.image("1.1.0"), "env": env}
    model = load("s3://models/jumpstart/", **args)
    assert model(asking()).json == [{"generated_text": own.text(PROMPT, 5)}]
    assert "context is 128" in refusal(model(asking(max_new_tokens=200)))
    assert local.planned("s3://models/jumpstart/", **args).args.workers == 1


def test_hf_model_id_may_name_a_folder_of_the_archive(serve, own, llama, tmp_path):
    files = {f"llama/{path.name}": path.read_bytes() for path in llama.iterdir()}
    for number, others in enumerate([{}, {"other/config.json": "{}"}]):
        source = tar(tmp_path / f"{number}.tar.gz", files | others)
        model = serve(source=source, HF_MODEL_ID="/opt/ml/model/llama")
        assert model(asking()).json == [{"generated_text": PROMPT + own.text(PROMPT, 5)}]


def test_an_encoder_decoder_model_from_the_hub(serve):
    name, inputs = "google-t5/t5-small", "translate English to German: The house is wonderful."
    env = {"HF_MODEL_ID": "", "MAX_INPUT_LENGTH": "1024", "MAX_TOTAL_TOKENS": "2048"}
    model = serve("2.0.1", f"hf://{name}", **env)
    (reply,) = model({"inputs": inputs, "parameters": {"decoder_input_details": True}}).json
    found = reply["details"]
    assert reply["generated_text"] == "Das Haus ist wunderbar."
    assert "".join(token["text"] for token in found["tokens"]) == " Das Haus ist wunderbar.</s>"
    assert (found["finish_reason"], found["tokens"][-1]["special"]) == ("eos_token", True)
    assert found["prefill"] == [{"id": 0, "text": "<pad>", "logprob": None}]
    assert model(asking("a house " * 200, max_new_tokens=1)).headers["x-prompt-tokens"] == "601"
    assert model(method="GET", path="/info").json["model_id"] == name


def test_hf_model_id_needs_no_archive(serve, tmp_path):
    model = serve("1.1.0", tmp_path, HF_MODEL_ID="distilbert/distilgpt2")
    own, inputs = tgi.Reference("distilbert/distilgpt2"), "Hello, my name is"
    text = inputs + own.tokenizer.decode(own.steps(inputs, 5)[0])
    assert model(asking(inputs)).json == [{"generated_text": text}]


def lose_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "1.safetensors")
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    write(folder, {"model.safetensors.index.json": json.dumps(index)})


def test_an_image_for_neuron_is_refused(llama):
    image = "huggingface-pytorch-tgi-inference:1.13.1-optimum0.0.17-neuronx-py310-ubuntu22.04"
    with pytest.raises(LoadError, match="for Neuron"):
        local.planned(llama, image=image)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda f: (f / "config.json").rename(f / "adapter_config.json"), "merge_and_unload"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "model.safetensors").unlink(), "no .safetensors"),
        (lambda f: [each.unlink() for each in f.glob("tokenizer*")], "no tokenizer"),
        (lose_a_shard, "lists 2.safetensors, which is missing"),
        (lambda f: tgi.edit(f / "config.json", vision_config={}), "reads images"),
        (lambda f: tgi.edit(f / "config.json", quantization_config={}), "needs vLLM"),
    ],
)
def test_check_refuses_what_will_not_load(copy, change, words):
    change(copy)
    with pytest.raises(LoadError, match=words):
        local.planned(copy, image=tgi.image("3.0.1"))


def test_a_script_is_neither_run_nor_overlooked(copy, tmp_path):
    script = write(tmp_path / "code", {"inference.py": "def model_fn(model_dir): pass"})
    with pytest.raises(LoadError, match="TGI runs no script"):
        local.planned(copy, image=tgi.image("3.0.1"), script=str(script))
    shutil.copytree(script, copy / "code")
    assert local.planned(copy, env={"MAX_TOTAL_TOKENS": "99"}).plan.contract == "huggingface"


def test_no_body_is_the_servers_fault(serve):
    model = serve(MAX_TOTAL_TOKENS="24")
    numbers = st.integers(-2, 5) | st.floats() | st.sampled_from([2**31 - 1, 2**64 - 1, 10**400])
    plain = st.none() | st.booleans() | numbers | st.sampled_from(["", "a", "\ud800"])
    values = plain | st.lists(plain, max_size=2) | st.dictionaries(st.text(max_size=1), plain)

    def some_of(fields):
        return st.dictionaries(st.sampled_from(sorted(fields)), values, max_size=2)

    @settings(max_examples=150)
    @given(
        some_of(bodies.PARAMETERS).map(lambda found: asking(**found))
        | some_of(bodies.CHAT).map(lambda found: {"messages": HI, **found})
        | some_of(bodies.MESSAGE).map(lambda found: {"messages": [HI[0] | found]})
        | some_of(bodies.COMPLETION).map(lambda found: {"prompt": "a", **found})
    )
    def check(body):
        answer = model(body)
        assert answer.status in (200, 422) and not answer.broken, answer.text
        assert "NaN" not in answer.text and "Infinity" not in answer.text

    check()
