import json
import shutil
from dataclasses import replace

import pytest
from rehost.configs import LoadError, ModelArgs
from rehost.handlers.contracts.lmi import options, properties
from rehost.handlers.planning import addresses, planner
from support import SENTIMENT, lmi, local, write

ASYNC = "djl_python.lmi_vllm.vllm_async_service"
PLAIN = "from djl_python import Output\ndef handle(inputs): pass\n"


@pytest.fixture
def plan(llama, tmp_path_factory):
    def plan(properties="", release=31, files=None, **args):
        folder = shutil.copytree(llama, tmp_path_factory.mktemp("lmi"), dirs_exist_ok=True)
        write(folder, {"serving.properties": properties.replace(" ", "\n"), **(files or {})})
        return local.planned(folder, **{"image": lmi.image(release), **args}).plan

    return plan


@pytest.mark.parametrize(
    ("release", "properties", "loader"),
    [
        (26, "", "pipeline"),
        (26, "option.rolling_batch=auto batch_size=4", "rolling"),
        (27, "", "rolling"),
        (34, "option.entryPoint=djl_python.huggingface", "rolling"),
        (34, "batch_size=4", "pipeline"),
        (33, f"option.rolling_batch=disable option.async_mode=true option.entryPoint={ASYNC}", "asynchronous"),
        (36, "", "asynchronous"),
        (36, "option.rolling_batch=auto", "asynchronous"),
        (36, "option.rolling_batch=vllm", "rolling"),
        (36, "option.rolling_batch=disable", "pipeline"),
        (None, "option.async_mode=true", "asynchronous"),
        (None, "engine=MPI option.rolling_batch=auto", "rolling"),
    ],
)  # fmt: skip
def test_the_mode_follows_the_release(plan, release, properties, loader):
    assert plan(properties, release).recipe.loader == f"lmi.{loader}"


@pytest.mark.parametrize(
    ("release", "properties", "kind", "backend"),
    [
        (26, "engine=MPI option.rolling_batch=auto", "Llama", "lmi-dist"),
        (26, "engine=MPI option.rolling_batch=auto", "Mistral", "scheduler"),
        (26, "option.rolling_batch=auto", "Llama", "scheduler"),
        (27, "", "Phi", "lmi-dist"),
        (27, "", "Phi3", "scheduler"),
        (28, "", "Phi3", "lmi-dist"),
        (28, "", "Gemma2", "scheduler"),
        (29, "", "Gemma2", "lmi-dist"),
        (31, "", "Olmo", "lmi-dist"),
        (33, "option.rolling_batch=lmi-dist", "Llama", "vllm"),
    ],
)
def test_the_backend_follows_the_release_and_the_model(plan, release, properties, kind, backend):
    config = json.dumps({"model_type": kind.lower(), "architectures": [f"{kind}ForCausalLM"]})
    assert plan(properties, release, {"config.json": config}).recipe.parsed["backend"] == backend


def test_the_first_scheduler_is_refused(plan):
    with pytest.raises(LoadError, match="scheduler.*rolling_batch=lmi-dist"):
        plan("option.rolling_batch=auto", 23)


def test_options_that_lmi_did_not_read_are_no_obstacle(plan):
    from_the_sdk = "option.device_id=0 option.prediction_timeout=9 option.load_in_8bit=False"
    assert plan(from_the_sdk, gpus=1).warnings == []
    (warning,) = plan("option.rolling_batch=disable option.rope_scaling=2").warnings
    assert warning.startswith("option.rope_scaling has no effect")


@pytest.mark.parametrize(
    ("properties", "files", "cause"),
    [
        ("engine=DeepSpeed", {}, "engine DeepSpeed. Set engine=Python"),
        ("engine=FasterTransformer", {}, "engine FasterTransformer"),
        ("engine=OnnxRuntime", {}, "engine OnnxRuntime.*model.py"),
        ("option.entryPoint=djl_python.transformers_neuronx", {}, "for Neuron"),
        ("option.rolling_batch=trtllm", {}, "for TensorRT-LLM"),
        ("option.entryPoint=../a.py", {}, "names no file"),
        ("option.entryPoint=https://example.invalid/a.py", {}, "names no file"),
        ("option.enable_lora=true", {}, "enable_lora needs adapters"),
        ("", {"adapters/a/adapter_config.json": "{}"}, "adapters/"),
        ("option.quantize=awq", {}, "Only vLLM can honour option.quantize"),
        ("option.rope_scaling=2", {}, "Only vLLM can honour option.rope_scaling"),
        ("option.entryPoint=djl_python.deepspeed", {}, "for DeepSpeed"),
        ("option.gpu_memory_utilization=0.0", {}, "above 0"),
        ("option.tool_call_parser=hermes", {}, "tool parser"),
        ("option.output_formatter=3p", {}, "output_formatter must be"),
        ("option.dtype=int8", {}, "dtype is 'int8'"),
        ("option.max_model_len=long", {}, "max_model_len must be a whole number"),
        ("option.task=text_embedding", {}, "contract: tei"),
        ("option.model_id=/opt/ml/model/absent", {}, "names no folder"),
        ("option.model_id=djl://ai.djl/a", {}, "model zoo"),
        ("option.chat_template=absent.jinja", {}, "chat_template names no file"),
        ("", {"serving.properties": b"\xff\xfea"}, "UTF-8"),
        ("", {"model.py": "@output_formatter\ndef mine(o): pass"}, "@output_formatter"),
        ("", {"model.py": "import deepspeed\n" + PLAIN}, "imports DeepSpeed"),
        ("", {"model.py": "import vllm\n" + PLAIN}, "`requirements`"),
        ("", {"model.py": "from djl_python.huggingface import A\n" + PLAIN}, "djl_python.huggingface.A, which rehost lacks"),
        ("", {"model.py": "async def handle(inputs): pass"}, "inner protocol"),
        ("option.rolling_batch=vllm", {"model.py": PLAIN}, "inner protocol"),
        ("engine=MPI", {"model.py": PLAIN}, "once for each GPU"),
    ],
)  # fmt: skip
def test_what_cannot_run_is_refused_by_name(plan, properties, files, cause):
    with pytest.raises(LoadError, match=cause):
        plan(properties, files=files)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"image": None}, "Set `image`.*OPTION_ROLLING_BATCH"),
        ({"image": "djl-inference:0.40.0-lmi40.0.0-cu140"}, "Set `image`"),
        ({"image": "djl-inference:0.33.0-tensorrtllm0.21.0-cu128"}, "for TensorRT-LLM"),
        ({"image": "djl-inference:0.29.0-neuronx-sdk2.19.1"}, "for Neuron"),
        ({"env": {"HF_MODEL_QUANTIZE": "awq"}}, "HF_MODEL_QUANTIZE"),
        ({"env": {"SERVING_LOAD_MODELS": "a::DeepSpeed=/opt/ml/model"}}, "engine DeepSpeed"),
        ({"env": {"SERVING_LOAD_MODELS": "a=s3://b/c"}}, "SERVING_LOAD_MODELS"),
    ],
)
def test_so_are_images_and_variables(plan, args, cause):
    with pytest.raises(LoadError, match=cause):
        plan(**args)


# The fields of djl_python's classes of properties, in 0.27, 0.31, 0.34 and 0.36.
FIELDS = [
    "batch_size",
    "bedrock_compat",
    "chat_template",
    "chat_template_content_format",
    "cluster_size",
    "cpu_offload_gb_per_gpu",
    "data_type",
    "decoding_strategy",
    "device",
    "device_map",
    "disable_flash_attn",
    "disable_logprobs_during_spec_decoding",
    "disable_sliding_window",
    "draft_model_id",
    "draft_model_tp_size",
    "dtype",
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_lora",
    "enable_prefix_caching",
    "enable_reasoning",
    "enable_streaming",
    "enforce_eager",
    "fully_sharded_loras",
    "generation_config",
    "gpu_memory_utilization",
    "input_formatter",
    "is_peft_model",
    "limit_mm_per_prompt",
    "lmcache_auto_config",
    "load_format",
    "load_in_4bit",
    "load_in_8bit",
    "long_lora_scaling_factors",
    "lora_dtype",
    "lora_extra_vocab_size",
    "low_cpu_mem_usage",
    "max_cpu_loras",
    "max_logprobs",
    "max_lora_rank",
    "max_loras",
    "max_model_len",
    "max_rolling_batch_prefill_tokens",
    "max_rolling_batch_size",
    "max_sparsity",
    "max_splits",
    "mpi_mode",
    "multi_gpu",
    "ngram_prompt_lookup_max",
    "ngram_prompt_lookup_min",
    "normalize",
    "num_speculative_tokens",
    "output_formatter",
    "override_neuron_config",
    "pipeline_parallel_degree",
    "preloaded_model",
    "qlora_adapter_name_or_path",
    "quantize",
    "reasoning_parser",
    "record_acceptance_rate",
    "revision",
    "rolling_batch",
    "spec_decoding_acceptance_method",
    "spec_length",
    "speculative_disable_by_batch_size",
    "speculative_draft_model",
    "speculative_draft_tensor_parallel_size",
    "speculative_length",
    "speculative_max_model_len",
    "speculative_model",
    "speculative_model_quantization",
    "speculative_telemetry",
    "task",
    "tensor_parallel_degree",
    "tgi_compat",
    "tokenizer_mode",
    "tool_call_parser",
    "trust_remote_code",
    "typical_acceptance_sampler_posterior_alpha",
    "typical_acceptance_sampler_posterior_threshold",
    "use_passive_workers",
    "use_v2_block_manager",
    "waiting_steps",
]


def test_every_option_is_read_has_no_bearing_or_is_refused_by_name(tmp_path):
    found = properties.Properties(tmp_path, 31, {f"option.{name}": "1" for name in FIELDS}, {})
    tables = (
        options.READ,
        options.WITHOUT_BEARING,
        options.TUNING,
        options.REFUSED,
        options.REFUSED_WITHOUT_SCRIPT,
    )
    for name in FIELDS:
        assert sum(name in table for table in (*tables, options.unknown(found))) == 1
    alone = {f"option.{name}": "1" for name in options.unknown(found)}
    with pytest.raises(LoadError) as caught:
        options.engine_settings(replace(found, values=alone), {}, 0).check({})
    assert all(name in str(caught.value) for name in alone) and "option.tokenizer_mode" in alone


def test_the_file_wins_over_options_and_those_over_other_variables(plan):
    env = {
        "OPTION_PREDICT_TIMEOUT": "2", "PREDICT_TIMEOUT": "3", "OPTION_MODEL_LOADING_TIMEOUT": "4",
        "MODEL_LOADING_TIMEOUT": "5", "SERVING_JOB_QUEUE_SIZE": "60", "MAX_CONCURRENT_REQUESTS": "70",
        "SERVING_LOAD_MODELS": "test::Python=/opt/ml/model", "OPTION_ENFORCE_EAGER": "true",
        "TENSOR_PARALLEL_DEGREE": "max", "OPTION_ENABLE_LORA": "false",
    }  # fmt: skip
    found = plan("option.predict_timeout=1 gpu.maxWorkers=2", env=env).settings
    assert [found[key] for key in ("timeout_s", "load_timeout_s", "max_queue", "workers")] == [1, 4, 60, 2]  # fmt: skip
    assert plan().settings["workers"] == 1
    batch = plan("max_batch_delay=7", files={"model.py": PLAIN}, env={"SERVING_BATCH_SIZE": "3"}).settings["batch"]  # fmt: skip
    assert (batch["max_size"], batch["max_wait_ms"]) == (3, 7)


def test_every_address_in_a_variable_is_held_to_allow_sources():
    env = {
        "OPTION_MODEL_ID": "a/b", "OPTION_s3url": "s3://c/d/*", "DJL_ENTRY_POINT": "/e.py",
        "OPTION_CHAT_TEMPLATE": "/f", "OPTION_ENV": "A=1,PYTHONPATH=/g", "OPTION_ENTRYPOINT": "own.py",
    }  # fmt: skip
    found = {address for _, address in addresses.in_variables(env)}
    assert found == {"hf://a/b", "s3://c/d/", "/e.py", "/f", "/g"}


def test_weights_on_s3_keep_the_version_that_was_planned(load, llama, own, s3, tmp_path):
    for path in llama.iterdir():
        s3.upload_file(str(path), "models", f"lmi/{path.name}")
    write(tmp_path, {"serving.properties": "option.model_id=s3://models/lmi/"})
    args = {"image": lmi.image(31), "env": {"SAGEMAKER_MULTI_MODEL": "true"}}
    assert load(tmp_path, **args)({"inputs": "a"}).json == {"generated_text": own.text("a", 30)}
    before = local.planned(tmp_path, **args)
    s3.put_object(Bucket="models", Key="lmi/config.json", Body=b"{}")
    with pytest.raises(LoadError, match="model_type"):
        local.planned(tmp_path, **args)
    given = ModelArgs.parse(before.plan.given)
    assert planner.plan(given, before.plan.version).plan.version == before.plan.version

    code = "import os\nfrom djl_python import Output\nseen = []\ndef handle(i):\n    seen.append(i.get_property('model_id'))\n    return Output().add(os.listdir(seen[0]))"
    write(tmp_path, {"serving.properties": "option.s3url=s3://models/lmi/*", "model.py": code})
    assert "tokenizer.json" in load(tmp_path)(b"1").json


def test_jumpstart_goes_by_its_image_and_reads_an_s3_prefix(load, llama, own, s3):
    for path in llama.iterdir():
        s3.upload_file(str(path), "models", f"prepack/v2.0.0/{path.name}")
    s3.put_object(Bucket="models", Key="prepack/v2.0.0/code/inference.py", Body=b"1 / 0")
    # These are the variables of Llama 3.1 and gpt-oss, in the SageMaker SDK's specifications.
    env = {
        "ENDPOINT_SERVER_TIMEOUT": "3600", "HF_MODEL_ID": "/opt/ml/model", "MAX_BATCH_SIZE": "16",
        "MODEL_CACHE_ROOT": "/opt/ml/model", "OPTION_ENABLE_CHUNCKED_PREFILL": "True",
        "OPTION_ENFORCE_EAGER": "true", "OPTION_GPU_MEMORY_UTILIZATION": "0.95",
        "OPTION_MAX_MODEL_LEN": "131072", "OPTION_MAX_NUM_BATCHED_TOKENS": "131072",
        "OPTION_SPECULATIVE_DRAFT_MODEL": "/opt/ml/additional-model-data-sources/draft_model",
        "OPTION_TENSOR_PARALLEL_DEGREE": "8", "SAGEMAKER_CONTAINER_LOG_LEVEL": "20",
        "SAGEMAKER_ENV": "1", "SAGEMAKER_MODEL_SERVER_TIMEOUT": "3600",
        "SAGEMAKER_MODEL_SERVER_WORKERS": "1", "SAGEMAKER_PROGRAM": "inference.py",
        "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/model/code",
    }  # fmt: skip
    model = load("s3://models/prepack/v2.0.0/", image=lmi.image(29), env=env)
    assert model({"inputs": "a"}).json == {"generated_text": own.text("a", 30)}


def test_weights_in_a_folder_of_the_archive_or_on_the_hub(load, llama, tmp_path):
    shutil.copytree(llama, tmp_path / "weights")
    for name in ("weights", "/opt/ml/model/weights"):
        write(tmp_path, {"serving.properties": f"option.model_id={name}"})
        assert load(tmp_path, image=lmi.image(31))({"inputs": "a"}).json["generated_text"]
    write(tmp_path, {"serving.properties": f"option.model_id={SENTIMENT[5:]}"})
    pinned = local.planned(tmp_path).plan
    assert (pinned.recipe.report.task, len(pinned.version.partition("@")[2])) == ("text-classification", 40)  # fmt: skip
    alone = local.planned(SENTIMENT, image=lmi.image(31), env={"HF_TASK": "feature-extraction"})
    assert alone.plan.recipe.report.task == "feature-extraction"
    with pytest.raises(LoadError, match="OPTION_REVISION in `source`"):
        local.planned(SENTIMENT, image=lmi.image(31), env={"OPTION_REVISION": "other"})
