"""Every variable and request key of TGI 0.6 to 3.3, from its launcher and its router."""

import json

import pytest
from rehost.cli.check import arguments
from rehost.configs import LoadError
from rehost.configs.sagemaker import model_id
from rehost.handlers.contracts.tgi import bodies, launcher
from rehost.handlers.contracts.tgi.releases import Release
from support import local, tgi

IMAGE = tgi.image("3.0.1")
VLLM = {"REHOST_ENGINE": "vllm"}
LIMITS = {
    "MAX_BEST_OF": "max_best_of",
    "MAX_CLIENT_BATCH_SIZE": "max_client_batch_size",
    "MAX_CONCURRENT_REQUESTS": "max_concurrent_requests",
    "MAX_INPUT_LENGTH": "max_input_tokens",
    "MAX_INPUT_TOKENS": "max_input_tokens",
    "MAX_STOP_SEQUENCES": "max_stop_sequences",
    "MAX_TOP_N_TOKENS": "max_top_n_tokens",
    "MAX_TOTAL_TOKENS": "max_total_tokens",
}
FOR_THE_ENGINE = {
    "CUDA_MEMORY_FRACTION": ("0.5", "gpu_memory_share", 0.5),
    "DTYPE": ("bfloat16", "dtype", "bfloat16"),
    "HF_MODEL_QUANTIZE": ("bitsandbytes-nf4", "quantize", "bitsandbytes"),
    "HF_MODEL_TRUST_REMOTE_CODE": ("true", "trust_remote_code", True),
    "MAX_BATCH_PREFILL_TOKENS": ("7", "max_prefill_tokens", 7),
    "MAX_BATCH_SIZE": ("7", "max_sequences", 7),
    "NUM_SHARD": ("2", "gpus", 2),
    "QUANTIZE": ("awq", "quantize", "awq"),
    "SHARDED": ("false", "gpus", 1),
    "SM_NUM_GPUS": ("2", "gpus", 2),
    "TRUST_REMOTE_CODE": ("true", "trust_remote_code", True),
}
TESTED_ELSEWHERE = {"HF_MODEL_ID", "HF_MODEL_REVISION", "MESSAGES_API_ENABLED", "PAYLOAD_LIMIT"}
REFUSED = """
    API_KEY KV_CACHE_DTYPE LORA_ADAPTERS NGROK ROPE_FACTOR ROPE_SCALING TOKENIZER_CONFIG_PATH
    WEIGHTS_CACHE_OVERRIDE
"""
# They tune TGI's kernels, queue, ports and logs, or what is refused. The entry point sets MODEL_ID.
NO_BEARING = """
    ATTENTION COMPUTE_TYPE CORS_ALLOW_ORIGIN CUDA_GRAPHS DISABLE_CRASH_REPORTS DISABLE_CUSTOM_KERNELS
    DISABLE_EXLLAMA DISABLE_GRAMMAR_SUPPORT DISABLE_USAGE_STATS ENABLE_CUDA_GRAPHS
    ENABLE_PREFILL_LOGPROBS EXLLAMA_VERSION GRACEFUL_TERMINATION_TIMEOUT HOSTNAME JSON_OUTPUT
    LOG_COLORIZE LOG_LEVEL MASTER_ADDR MASTER_PORT MAX_BATCH_TOTAL_TOKENS MAX_WAITING_TOKENS MODEL_ID
    NGROK_AUTHTOKEN NGROK_DOMAIN NGROK_EDGE NGROK_PASSWORD NGROK_USERNAME OTLP_ENDPOINT
    OTLP_SERVICE_NAME PORT PREFILL_CHUNKING PREFIX_CACHING PROMETHEUS_PORT SHARD_UDS_PATH SPECULATE
    TGI_WIGGLE_ROOM USAGE_STATS USE_FLASH_ATTENTION VALIDATION_WORKERS WAITING_SERVED_RATIO
    WATERMARK_DELTA WATERMARK_GAMMA
"""
# A value of each parameter that is refused, and what the refusal says.
PARAMETERS = [
    ({"adapter_id": 1}, "parameters.adapter_id: invalid type"),
    ({"best_of": 2}, "you must use sampling when `best_of` is > 1"),
    ({"best_of": 2**60, "top_k": 2}, f"`best_of` must be > 0 and <= 2. Given: {2**60}"),
    ({"decoder_input_details": None}, "expected a boolean"),
    ({"details": 1}, "expected a boolean"),
    ({"do_sample": "true"}, "expected a boolean"),
    ({"frequency_penalty": 3}, "`frequency_penalty` must be >= -2.0 and <= 2.0"),
    ({"frequency_penalty": 1}, "`frequency_penalty` is not supported"),
    ({"grammar": {"type": "regex", "value": "a"}}, "`grammar` is not supported"),
    ({"max_new_tokens": 0}, "`max_new_tokens` must be strictly positive"),
    ({"max_new_tokens": 2.0}, "expected u32"),
    ({"max_new_tokens": 127}, "must be <= 128. Given: 2 `inputs` tokens and 127 `max_new_tokens`"),
    ({"repetition_penalty": 0}, "`repetition_penalty` must be strictly positive"),
    ({"return_full_text": 0}, "expected a boolean"),
    ({"seed": -1}, "expected u64"),
    ({"seed": 1, "best_of": 2, "top_k": 2}, "`seed` must not be set when `best_of` > 1"),
    ({"stop": "a"}, "expected a sequence"),
    ({"stop": ["a"] * 5}, "`stop` supports up to 4 stop sequences. Given: 5"),
    ({"temperature": 0}, "Input validation error: `temperature` must be strictly positive"),
    ({"top_k": 0}, "`top_k` must be strictly positive"),
    ({"top_n_tokens": 6}, "`top_n_tokens` must be >= 0 and <= 5. Given: 6"),
    ({"top_p": 1}, "`top_p` must be > 0.0 and < 1.0"),
    ({"truncate": 128}, "`truncate` must be strictly positive and less than 127. Given: 128"),
    ({"typical_p": 0}, "`typical_p` must be > 0.0 and < 1.0"),
    ({"watermark": True}, "`watermark` is not supported"),
]
OPENAI = "frequency_penalty max_tokens model seed stop stream temperature top_p"
CHAT = """
    logit_bias logprobs max_completion_tokens messages n presence_penalty response_format
    stream_options tool_choice tool_prompt tools top_logprobs
"""


def test_the_lists_are_whole():
    assert set(launcher.READ) == {*LIMITS, *FOR_THE_ENGINE, *TESTED_ELSEWHERE}
    assert bodies.PARAMETERS.keys() == {key for given, _ in PARAMETERS for key in given}
    assert bodies.CHAT.keys() == {*OPENAI.split(), *CHAT.split()}
    assert bodies.COMPLETION.keys() == {*OPENAI.split(), "prompt", "repetition_penalty", "suffix"}


def test_variables_that_are_read(llama):
    for name, field in LIMITS.items():
        assert getattr(launcher.limits({name: "7"}, {}, Release((3, 0, 1))), field) == 7
    for name, (value, field, expected) in FOR_THE_ENGINE.items():
        assert getattr(launcher.engine_settings({name: value, **VLLM}, 4, 9), field) == expected
    assert launcher.engine_settings(VLLM, 4, 9).gpus == 4
    limited = local.planned(llama, image=IMAGE, env={"PAYLOAD_LIMIT": str(2**19)})
    assert limited.args.max_body_mb == 0.5


@pytest.mark.parametrize(
    ("version", "lengths"),
    [((0, 8, 2), (1000, 1512)), ((1, 4, 5), (1024, 2048)), ((2, 4, 0), (4095, 4096)), ((3, 0, 1), (8191, 8192))],
)  # fmt: skip
def test_each_releases_limits(version, lengths):
    found = launcher.limits({}, {"max_position_embeddings": 8192}, Release(version))
    assert (found.max_input_tokens, found.max_total_tokens) == lengths


def test_variables_that_are_refused(llama):
    unreadable = [*LIMITS, *FOR_THE_ENGINE, "MESSAGES_API_ENABLED", "PAYLOAD_LIMIT"]
    for env in [
        *({name: "some"} for name in [*REFUSED.split(), *unreadable]),
        {"HF_MODEL_QUANTIZE": "gptq"},
        {"MAX_INPUT_LENGTH": "5", "MAX_INPUT_TOKENS": "6"},
        {"MAX_TOTAL_TOKENS": "5", "MAX_INPUT_TOKENS": "5"},
        {"REVISION": "v2", "HF_MODEL_ID": "a/b"},
        {"SM_NUM_GPUS": "2", **VLLM},
    ]:
        with pytest.raises(LoadError, match=next(iter(env))):
            local.planned(llama, image=IMAGE, env=env)


def test_variables_and_keys_without_bearing(serve):
    body = {"inputs": "a", "parameters": {"max_new_tokens": 9}}
    usual = serve()(body).json
    model = serve(**dict.fromkeys(NO_BEARING.split(), "1"))
    body["parameters"] |= {"adapter_id": "x", "num_beams": 4, "frequency_penalty": 0, "seed": None}
    assert model(body).json == usual


def test_gpus_are_never_asked_for_by_a_variable(llama):
    on_cpu = local.planned(llama, image=IMAGE, env={"SM_NUM_GPUS": "4"})
    assert not on_cpu.args.gpus and "runs on the CPU" in on_cpu.plan.warnings[0]
    on_four = local.planned(llama, image=IMAGE, env={"SM_NUM_GPUS": "4"}, gpus=4)
    assert "one of its 4 GPUs" in on_four.plan.warnings[0]


def test_bodies_that_are_refused(serve):
    model, chat = serve(), {"messages": [{"role": "user", "content": "a"}]}
    for body, words in [
        *(({"inputs": "a", "parameters": given}, words) for given, words in PARAMETERS),
        ({"inputs": ""}, "`inputs` cannot be empty"),
        ({"inputs": ["a"]}, "expected a string"),
        ({}, "missing field `inputs`"),
        ([], "expected a map"),
        (chat | {"tools": [{}]}, "`tools` needs a grammar"),
        (chat | {"response_format": {}}, "`response_format` needs a grammar"),
        (chat | {"logit_bias": {"1": 1}}, "logit_bias: invalid type"),
        ({"messages": [{"role": "user", "content": [{"image_url": {}}]}]}, "`text`"),
        ({"prompt": "a", "suffix": "b"}, "Suffix is not supported"),
    ]:
        answer = model(body)
        assert answer.status == 422 and words in answer.text, body
    assert json.loads(model({"inputs": ""}).body)["error_type"] == "validation"
    assert model(b"{").status == 400
    assert model({"inputs": "a"}, "text/plain").status == 415


@pytest.mark.parametrize(
    ("env", "source"),
    [
        ({"HF_MODEL_ID": "a/b"}, "hf://a/b"),
        ({"HF_MODEL_ID": "a/b", "HF_MODEL_REVISION": "v2"}, "hf://a/b@v2"),
        ({"HF_MODEL_ID": "a/b", "HF_REVISION": "v2"}, "hf://a/b@v2"),
        ({"HF_MODEL_ID": "c/d", "OPTION_MODEL_ID": "a/b", "OPTION_REVISION": "v2"}, "hf://c/d@v2"),
        ({"OPTION_MODEL_ID": "a/b", "HF_REVISION": "v2"}, "hf://a/b"),
        ({"OPTION_MODEL_ID": "s3://a/b/"}, "s3://a/b/"),
        ({"HF_MODEL_ID": "/opt/ml/model"}, ""),
    ],
)
def test_with_no_archive_the_variables_are_the_source(env, source):
    assert model_id.as_source(env | {"A": "1"}) == (source, ({} if source else env) | {"A": "1"})


def test_a_prefix_that_stands_for_the_archive_may_name_other_weights():
    env = {"OPTION_MODEL_ID": "a/b", "OPTION_REVISION": "v2"}
    assert model_id.as_source({"HF_MODEL_ID": "s3://c/d/", **env}) == ("s3://c/d/", env)


def test_check_needs_no_source_if_a_variable_names_the_model():
    (args,) = arguments.models([], arguments.settings(["HF_MODEL_ID=a/b"], image=IMAGE))
    assert (args.source, args.env, args.image) == ("hf://a/b", {}, IMAGE)
