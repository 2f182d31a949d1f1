import json
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from rehost import sources
from rehost.configs import LoadError
from rehost.handlers import acceleration
from rehost.handlers.errors import BadRequest, RequestError
from rehost.handlers.planning.archive import Options
from rehost.handlers.runtimes.generation import EngineSettings, GenerationRequest, text_of
from rehost.handlers.runtimes.generation.local import TransformersEngine
from rehost.handlers.runtimes.generation.sampling import Sampler
from rehost.handlers.runtimes.generation.text import Decoder, Stops
from rehost.handlers.runtimes.openai.completions import Completions
from support import close_to, tiny
from support.local import planned

PROMPT = [464, 3139, 286, 4881, 318]
ASKED = GenerationRequest(PROMPT, 8)


def engine_of(folder, accelerate=True, **generation):
    config = transformers.AutoConfig.from_pretrained(folder)
    head = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, head).from_pretrained(folder)
    model.generation_config.update(**generation)
    options = Options.of(planned(folder, accelerate=accelerate).plan.settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return TransformersEngine(model, tokenizer, acceleration.accelerate(model, options))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.generator(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="module")
def engine(folder):
    return engine_of(folder, no_repeat_ngram_size=2)


def ids(tokens):
    return [token.id for token in tokens]


def stock(engine, **settings):
    made = engine.model.generate(torch.tensor([PROMPT]), max_new_tokens=8, **settings)
    return made[0, 1 if engine.is_encoder_decoder else len(PROMPT) :].tolist()


def test_each_key_does_what_generate_does(engine):
    greedy = stock(engine)
    for fields, settings in [
        ({}, {}),
        ({"repetition_penalty": 3.0}, {"repetition_penalty": 3.0}),
        ({"logit_bias": {7: 9.0}}, {"sequence_bias": [[[7], 9.0]]}),
        ({"stop_ids": [greedy[3]]}, {"eos_token_id": greedy[3]}),
        (
            {"stop_ids": [greedy[0]], "min_new_tokens": 3},
            {"eos_token_id": greedy[0], "min_new_tokens": 3},
        ),
        *(({"temperature": 2, **each}, {}) for each in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1})),
        ({"temperature": 1e-300}, {}),
    ]:
        assert ids(engine.generate(replace(ASKED, **fields))) == stock(engine, **settings), fields
    for name in ("presence_penalty", "frequency_penalty"):
        assert len(set(ids(engine.generate(replace(ASKED, **{name: 2}))))) == 8 > len(set(greedy))


def test_how_a_text_ends(engine):
    ending = replace(ASKED, logit_bias={50256: 100.0})
    (last,) = engine.generate(ending)
    assert (last.finish, last.special, last.text, last.added) == ("eos", True, "<|endoftext|>", "")
    tokens = list(engine.generate(replace(ending, ignore_eos=True)))
    assert [token.finish for token in tokens] == [None] * 7 + ["length"]
    whole = text_of(engine.generate(ASKED))
    stop = whole[4:9]
    for keeps, end in [(False, whole.index(stop)), (True, whole.index(stop) + 5)]:
        tokens = list(engine.generate(replace(ASKED, stops=["never", stop], keeps_stop=keeps)))
        assert (text_of(tokens), tokens[-1].finish, tokens[-1].stop) == (whole[:end], "stop", stop)
    inside = replace(ASKED, stops=[tokens[0].text[:-1]], stops_at_token_end=True)
    assert text_of(engine.generate(inside)) == whole


def test_log_probabilities_are_the_models(engine):
    tokens = list(engine.generate(replace(ASKED, logprobs=True, top_n=2, temperature=0.5, seed=1)))
    every = PROMPT + ids(tokens)
    with torch.no_grad():
        rows = engine.model(torch.tensor([every])).logits[0].log_softmax(1)
    expected = [float(rows[n, token]) for n, token in enumerate(every[1:])]
    first, *prefill = engine.prefill(PROMPT)
    assert (first.logprob, first.text) == (None, "The")
    assert [token.logprob for token in [*prefill, *tokens]] == close_to(expected)
    assert ids(tokens[0].top) == rows[len(PROMPT) - 1].topk(2).indices.tolist()


def test_draws_follow_the_models_odds(engine):
    with torch.no_grad():
        best = engine.model(torch.tensor([PROMPT])).logits[0, -1].topk(2)
    cold = float(best.values[0] - best.values[1]) / torch.tensor(4.0).log().item()  # 4 to 1
    asked = [GenerationRequest(PROMPT, 1, cold, top_k=2, seed=seed) for seed in range(100)]
    drawn = [tokens[0].id for tokens in engine.generate_all(asked)]
    assert set(drawn) == set(best.indices.tolist())
    assert 70 <= drawn.count(best.indices[0]) <= 90


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"accelerate": False}),
        ("llama", {"cache_implementation": "static"}),
        ("bart", {}),
    ],
)
def test_texts_are_the_same_together_and_alone(tmp_path, model_type, settings):
    engine = engine_of(tiny.generator(tmp_path, model_type), **settings)
    asked = [ASKED, GenerationRequest(PROMPT[:2], 5, frequency_penalty=1)]
    asked += [replace(ASKED, temperature=0.7, top_p=0.9, seed=seed) for seed in (1, 2**64 - 1)]
    alone = [ids(engine.generate(each)) for each in asked]
    assert list(map(ids, engine.generate_all(asked))) == alone
    assert (alone[0], alone[2] != alone[3]) == (stock(engine), True)


def test_the_models_own_stops_and_guesses(folder):
    plain = list(engine_of(folder, accelerate=False).generate(ASKED))
    # This setting has `generate` take several tokens in one step.
    guessing = engine_of(folder, accelerate=False, prompt_lookup_num_tokens=3)
    assert list(guessing.generate(ASKED)) == plain
    stopping = engine_of(folder, accelerate=False, stop_strings=plain[0].text)
    assert [token.finish for token in stopping.generate(ASKED)] == ["stop"]


def test_scores_that_are_not_numbers_give_no_text(folder):
    engine = engine_of(folder, accelerate=False)
    engine.model.transformer.ln_f.bias.data[0] = torch.nan
    for temperature in (0, 1):
        with pytest.raises(RequestError, match="not finite"):
            next(engine.generate(replace(ASKED, temperature=temperature)))


def test_t5_reads_a_long_prompt_and_names_its_likely_tokens_as_in_the_text():
    engine = engine_of(sources.fetch("hf://google-t5/t5-small", {}, 10**10))
    assert engine.room([5] * 600) > 0
    assert engine.batching.startswith("not batched")
    body = {"prompt": "translate English to German: The house is red.", "temperature": 0}
    (choice,) = json.loads(Completions(engine).answer(body | {"logprobs": 2}, False).body)[
        "choices"
    ]
    scored = choice["logprobs"]
    assert choice["text"] == "Das Haus ist rot."
    assert [max(top, key=top.get) for top in scored["top_logprobs"]] == scored["tokens"]
    assert {len(top) for top in scored["top_logprobs"]} == {2}


@pytest.mark.parametrize("top_p", [0, 0.3, 0.9, 0.999])
@pytest.mark.parametrize("spread", [0.1, 5])
def test_top_p_keeps_the_tokens_that_transformers_keeps(top_p, spread):
    scores = torch.randn(1, 500, generator=torch.manual_seed(0)) * spread
    sampler = Sampler(replace(ASKED, temperature=1, top_p=top_p), 5, [], False)
    kept = sampler(torch.tensor([PROMPT]), scores).isfinite()
    assert torch.equal(kept, transformers.TopPLogitsWarper(top_p)(None, scores).isfinite())


def test_a_request_that_cannot_run_is_refused_at_once(engine):
    for fields, message in [
        ({"prompt": []}, "no tokens"),
        ({"prompt": [50257]}, "no token 50257"),
        ({"logit_bias": {-1: 1}}, "no token -1"),
        ({"max_new_tokens": 1020}, "context is 1024"),
    ]:
        with pytest.raises(BadRequest, match=message):
            engine.generate(replace(ASKED, **fields))
    with pytest.raises(BadRequest, match="surrogate"):
        engine.encode("\ud800")


def test_settings_that_the_engine_cannot_honour_are_refused_by_name():
    names = {"gpus": "SM_NUM_GPUS", "quantize": "QUANTIZE"}
    settings = EngineSettings(gpus=2, quantize="awq", names=names)
    settings.check({"REHOST_ENGINE": "vllm"})
    for refused, engine, message in [
        (settings, "", "Only vLLM can honour SM_NUM_GPUS, QUANTIZE"),
        (settings, "other", "Use transformers or vllm"),
        (EngineSettings(dtype="int8"), "", "dtype is 'int8'"),
        (EngineSettings(vllm_arguments={"api-key": "k"}), "vllm", "rehost sets api-key"),
    ]:
        with pytest.raises(LoadError, match=message):
            refused.check({"REHOST_ENGINE": engine})


@given(before=st.text(max_size=5), text=st.text("aé 語😀\n", max_size=12))
def test_pieces_join_to_the_decoded_text(engine, before, text):
    decoder = Decoder(engine.decode, engine.encode(before))
    assert "".join(map(decoder.add, engine.encode(text))) == text


@given(
    pieces=st.lists(st.text("ab", max_size=3), min_size=1, max_size=6),
    stop=st.text("ab", min_size=1, max_size=4),
    keeps=st.booleans(),
)
def test_a_stop_is_found_however_the_text_is_cut(pieces, stop, keeps):
    stops, shown = Stops([stop], False, keeps), ""
    for number, piece in enumerate(pieces, 1):
        if not stops.found:
            shown += stops.add(piece, is_last=number == len(pieces))
    before, found, _ = "".join(pieces).partition(stop)
    assert (shown, stops.found) == (before + found * keeps, found or None)
