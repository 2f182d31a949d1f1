import json

import pytest
import torch
import transformers
from rehost.handlers.acceleration import generation
from rehost.handlers.acceleration.generation import continuous, paged, products
from rehost.handlers.acceleration.graphs import sessions
from rehost.handlers.acceleration.guard.overriding import stock_method
from rehost.handlers.acceleration.suitability import Unsuited
from rehost.handlers.batching.scheduler import map_batched
from rehost.handlers.worker import protocol
from rehost.handlers.worker.answering import Batches, Call
from support import tiny, write
from support.local import request

PROMPTS = ["The film", "Maria from Lisbon loved the slow ending of it", "It was not", "A"]
GREEDY = {"do_sample": False, "max_new_tokens": 8}
SLIDING = {"sliding_window": 20}
OWN_SETTINGS = {
    **dict.fromkeys(("gemma3_text", "mistral", "mixtral", "phi3", "starcoder2"), SLIDING),
    "gpt_bigcode": {"num_key_value_heads": 1},
    "qwen3_moe": {"moe_intermediate_size": 8, "num_experts": 8},
}


@pytest.fixture
def steps(monkeypatch):
    """The number of texts in each shared step."""
    seen, real = [], paged.PagedBatch.step

    def counting(self, texts):
        seen.append(len(texts))
        return real(self, texts)

    monkeypatch.setattr(paged.PagedBatch, "step", counting)
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.generator(tmp_path_factory.mktemp("llama"), "llama")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data *= 100  # Its scores would often nearly tie.
    model.save_pretrained(folder)
    return folder


def small(model_type="llama", **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def installed(model, steps, max_rows=None):
    continuous.install(model, max_rows, pytest.fail)
    steps.clear()
    return model


def assert_together_is_alone(model, lengths=(1, 7, 30), **settings):
    def with_(generate):
        def answer(length):
            ids = torch.randint(3, 200, (1, length), generator=torch.manual_seed(length))
            return generate(ids, max_new_tokens=8 + length % 5, **settings).tolist()

        return answer

    alone = list(map(with_(stock_method(model, "generate")), lengths))
    assert map_batched(with_(model.generate), lengths) == alone


def bodies(answers):
    return [(answer.status, answer.body) for answer in answers]


@pytest.mark.parametrize("model_type", generation.CONTINUOUS_ARCHITECTURES)
def test_every_architecture(steps, model_type):
    model = installed(small(model_type, **OWN_SETTINGS.get(model_type, {})), steps)
    assert_together_is_alone(model, (1, 17, 30))
    assert max(steps) == 3


@pytest.mark.parametrize(
    ("settings", "is_shared"),
    [
        ({"eos_token_id": list(range(3, 30))}, True),
        ({"repetition_penalty": 1.5, "no_repeat_ngram_size": 1}, True),
        (
            {"suppress_tokens": list(range(3, 100)), "forced_eos_token_id": 2, "eos_token_id": 2},
            True,
        ),
        ({"min_new_tokens": 6, "eos_token_id": list(range(150))}, True),
        ({"num_beams": 2}, False),
        ({"guidance_scale": 2.0}, False),
        ({"use_cache": False}, False),
        ({"do_sample": True}, False),  # The caller has seeded torch.
    ],
)
def test_the_models_generation_config_counts(steps, settings, is_shared):
    model = small()
    model.generation_config.update(**settings)
    assert_together_is_alone(installed(model, steps))
    assert bool(steps) == is_shared


def test_positions_that_change_with_a_texts_length(steps):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    for model in (
        small("phi3", rope_parameters=rope, original_max_position_embeddings=32),
        small(rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    ):
        with pytest.raises(Unsuited, match="longest text"):
            installed(model, steps)


@pytest.mark.parametrize("saved", [{"cache_implementation": "hybrid"}, {"use_cache": False}])
def test_what_checkpoints_often_say_of_their_cache_does_not_stop_sharing(
    load, folder, steps, saved
):
    model = load(folder, env={"OPTION_ROLLING_BATCH": "vllm"})
    asked = [request({"inputs": text, "parameters": GREEDY}) for text in PROMPTS]
    expected = bodies(model.together(asked))
    model.handler.engine.model.generation_config.update(**saved)
    steps.clear()
    assert (bodies(model.together(asked)), steps[:1]) == (expected, [4])


def test_a_long_prompt_is_read_while_others_go_on(steps):
    assert_together_is_alone(installed(small(), steps), (4, 1200, 9))
    assert steps[:3] == [3] * 3


def test_texts_wait_for_a_place_or_for_the_cache(steps, monkeypatch):
    assert_together_is_alone(installed(small(), steps, max_rows=2), (1, 2, 3, 4, 5))
    assert max(steps) == 2
    monkeypatch.setattr(continuous, "_MAX_CACHED_TOKENS", 90)
    assert_together_is_alone(installed(small(), steps), (28, 29, 27, 200, 5))
    assert (max(steps), min(steps)) == (3, 1)


def test_a_near_tie_is_settled_alone(steps, monkeypatch):
    model, real = small(), paged.PagedBatch.step
    with torch.no_grad():
        model.lm_head.weight[100:] = model.lm_head.weight[:100]

    def rounding_otherwise(self, texts):
        return {name: row + torch.arange(200) * 5e-7 for name, row in real(self, texts).items()}

    monkeypatch.setattr(paged.PagedBatch, "step", rounding_otherwise)
    assert_together_is_alone(installed(model, steps))
    assert steps


def test_a_text_that_fails_a_step_harms_no_other(steps):
    model = small()
    with torch.no_grad():
        model.model.embed_tokens.weight[199] = torch.nan
    installed(model, steps)

    def answer(token):
        try:
            return model.generate(torch.tensor([[5, token]]), max_new_tokens=4).tolist()
        except IndexError:
            return "refused"

    for tokens in ([6, 200, 7], [6, 199, 7], [6, 7]):
        assert map_batched(answer, tokens) == list(map(answer, tokens))
    assert steps[-4:] == [2] * 4


def test_an_engine_that_differs_from_generate_is_not_used(monkeypatch):
    real = paged.PagedBatch.step
    monkeypatch.setattr(
        paged.PagedBatch, "step", lambda *a: {name: row * 1.01 for name, row in real(*a).items()}
    )
    with pytest.raises(Unsuited, match="changed its scores"):
        continuous.install(small(), None, pytest.fail)


def test_a_pipeline_answers_together_as_it_does_alone(load, folder, steps):
    requests = [request({"inputs": text, "parameters": GREEDY}) for text in PROMPTS]
    requests += [
        request({"inputs": "Good", "parameters": GREEDY | other})
        for other in ({"do_sample": True, "top_k": 1}, {"num_beams": 2}, {"nonsense": 1})
    ]
    requests.append(request({"inputs": PROMPTS[1], "parameters": GREEDY, "stream": True}))
    requests.append(request({"inputs": PROMPTS[:2], "parameters": GREEDY}))
    expected = load(folder, accelerate=False).together(requests)
    assert [answer.status for answer in expected] == [200] * 6 + [400, 200, 200]
    model = load(folder)
    steps.clear()
    assert bodies(answers := model.together(requests)) == bodies(expected)
    assert steps[0] == 8

    events = [json.loads(chunk.removeprefix(b"data: ")) for chunk in answers[-2].chunks]
    assert (answers[-2].content_type, len(events) > 3) == ("text/event-stream", True)
    text = answers[-1].json[1][0]["generated_text"]
    assert PROMPTS[1] + "".join(event["token"]["text"] for event in events) == text
    assert events[-1]["generated_text"] == text
    assert model({"inputs": PROMPTS, "stream": True}).status == 400


def test_half_precision_is_batched_only_where_that_is_accepted(load, tmp_path, steps):
    small(vocab_size=50257).bfloat16().save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path)
    asked = [request({"inputs": text, "parameters": {"max_new_tokens": 3}}) for text in PROMPTS]
    for args, most in [({}, 0), ({"precision": "checkpoint"}, 4)]:
        model = load(tmp_path, contract="tgi", env={"DTYPE": "bfloat16"}, **args)
        steps.clear()
        assert [answer.status for answer in model.together(asked)] == [200] * 4
        assert steps == [most] * 3 * bool(most)


def test_a_script_that_seeds_torch_gets_its_own_draws(load, folder, tmp_path):
    script = """
import torch
def predict_fn(data, model):
    torch.manual_seed(1)
    return model(data["inputs"], do_sample=True, max_new_tokens=4)
"""
    path = write(tmp_path, {"inference.py": script}) / "inference.py"
    model, asked = load(folder, script=str(path), batch={"merge": True}), request({"inputs": "A"})
    assert bodies(model.together([asked] * 3)) == bodies(model.together([asked])) * 3


def completion(tokens, **more):
    body = {"prompt": "A", "temperature": 0, "max_tokens": tokens, **more}
    return vars(request(body, path="/v1/completions"))


def test_callers_join_and_leave_between_tokens(load, folder, steps):
    model, finished, chunks = load(folder, batch={"max_size": 3}), [], []

    def send(*messages):
        finished.extend(each.call for each in messages if isinstance(each, protocol.Finished))
        chunks.extend(each for each in messages if isinstance(each, protocol.Chunk))

    asked = [completion(1000, stream=True), completion(1000), completion(1000), completion(3)]
    calls = [Call(protocol.Submit(n, **each), send) for n, each in enumerate(asked)]

    def between_steps():
        if len(steps) == 3:
            batches.add(calls[2:])
        if len(steps) == 6:
            calls[1].cancel()
        if 3 in finished:
            calls[0].cancel()
            calls[2].cancel()

    batches = Batches(model.handler, between_steps, lambda: None)
    steps.clear()
    batches.add(calls[:2])
    batches.run()
    assert finished == [1, 3, 0, 2]
    assert (steps[:3], max(steps), len(steps) < 15) == ([2] * 3, 3, True)
    assert len(chunks) >= len(steps) - 1


def test_a_slow_reader_holds_up_nobody(load, folder, monkeypatch):
    model, sent = load(folder, batch={"max_size": 1}), []
    expected = model.together([request({"inputs": "A", "parameters": GREEDY, "stream": True})])
    monkeypatch.setattr(protocol, "STREAM_WINDOW", 300)

    def send(*messages):
        sent.extend(messages)
        if protocol.Finished(1) in messages:
            calls[0].note_taken(10**6)

    stream = vars(request({"inputs": "A", "parameters": GREEDY, "stream": True}))
    calls = [
        Call(protocol.Submit(n, **each), send) for n, each in enumerate([stream, completion(30)])
    ]
    batches = Batches(model.handler, lambda: None, lambda: None)
    batches.add(calls)
    batches.run()
    assert [each.call for each in sent if isinstance(each, protocol.Finished)] == [1, 0]
    assert [each.body for each in sent if isinstance(each, protocol.Chunk)] == expected[0].chunks


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2"])
def test_products_on_onnx_runtime_until_a_weight_is_written(steps, monkeypatch, model_type):
    monkeypatch.setattr(products, "_MIN_WEIGHTS", 0)
    monkeypatch.setattr(products, "_LAYERS_IN_A_GRAPH", 4)
    monkeypatch.setattr(products.Products, "is_quicker_on", lambda *_: True)
    model, reasons, runs, real = small(model_type), [], [], sessions.Sessions.__call__
    monkeypatch.setattr(sessions.Sessions, "__call__", lambda *a: runs.append(1) or real(*a))
    assert continuous.install(model, None, reasons.append)[0].endswith("on ONNX Runtime")
    runs.clear()
    assert_together_is_alone(model)
    assert runs and not reasons
    assert steps[-1] == 1  # Even the last text stayed in the batch.
    model.lm_head.weight.data.numpy()[:100] *= -1
    assert_together_is_alone(model)
    assert reasons == ["the script has changed its weights"]


def test_products_that_are_no_quicker_are_not_used(monkeypatch):
    monkeypatch.setattr(products, "_MIN_WEIGHTS", 0)
    monkeypatch.setattr(products.trials, "gain", lambda *_: 1)
    assert continuous.install(small(), None, pytest.fail)[0] == "continuous batching"
