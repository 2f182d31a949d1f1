"""Chooses what serves a model: its script, or LMI's pipeline, rolling batch or async mode."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....configs import LoadError
from ....sources.compat import removeprefix
from ...planning.archive import Archive
from ...planning.detection import outline
from ..container import language_models
from ..container.entry import MODEL_DIR
from . import options
from .properties import EXAMPLE, SCRIPT, Properties

_USUAL, _ASYNC = "djl_python.huggingface", "djl_python.lmi_vllm.vllm_async_service"
_BACKENDS = ("vllm", "lmi-dist", "scheduler")
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# Up to 0.29, `rolling_batch=auto` chose lmi-dist for the models on LMI's lists, and LMI's own
# scheduler for the rest. Up to 0.27 there was a list of architectures, used only under MPI, and
# from 0.27 a list of model types. Each key is the release that added those names.
_LISTED_ARCHITECTURES = {
    23: "GPTNeoXForCausalLM LlamaForCausalLM RWForCausalLM T5ForConditionalGeneration",
    24: "FalconForCausalLM GPTBigCodeForCausalLM MPTForCausalLM",
}
_LISTED_TYPES = {
    27: "aquila baichuan bloom chatglm dbrx deci falcon gemma gpt2 gptj internlm2 llama mistral "
    "mixtral mpt opt phi qwen qwen2 stablelm starcoder2 t5",
    28: "cohere internlm jais phi3 qwen2_moe xverse",
    29: "arctic deepseek deepseek_v2 gemma2 jamba phi3small",
}
_ENGINES = {
    "DeepSpeed": f"Set engine=Python and option.entryPoint={_USUAL}, or load the model in model.py "
    "without DeepSpeed",
    "FasterTransformer": "Serve the model as transformers saves it, with engine=Python",
}


def refuse_other_engines(found: Properties, archive: Archive) -> None:
    loaded = archive.env.get("SERVING_LOAD_MODELS", "ALL")
    named, _, place = loaded.rpartition("=")
    if removeprefix(place, "file://").rstrip("/") not in ("ALL", MODEL_DIR):
        raise LoadError(
            "SERVING_LOAD_MODELS is not read. Remove it, and give the model as `source`."
        )
    engine = [*named.split(":"), "", ""][2] or found.values.get("engine") or "Python"
    if engine not in ("Python", "MPI"):
        advice = _ENGINES.get(engine, "Set engine=Python, and load the model in a model.py")
        raise LoadError(f"rehost cannot run DJL's engine {engine}. {advice}.")
    language_models.refuse_accelerator_image(archive, EXAMPLE)
    for name in ("entryPoint", "rolling_batch"):
        value = found.option(name) or ""
        is_built_in = name == "rolling_batch" or value.startswith("djl_python.")
        if is_built_in and value not in ("", _USUAL, _ASYNC, "auto", "disable", *_BACKENDS):
            named_engine = next((each for each in _ENGINES if each.lower() in value), None)
            other = named_engine or language_models.accelerator_in(value)
            raise LoadError(
                f"{found.name(name)} is {value}{f', for {other}' if other else ''}, which rehost "
                "cannot run. Remove it to serve a transformers model, or write a model.py."
            )


def script(found: Properties, archive: Archive) -> Path | None:
    """Return the user's file that LMI would import, even if it lacks the handler function."""
    name = found.option("entryPoint")
    if archive.script and archive.script.is_file():
        return archive.script
    if archive.from_hub and not archive.script:
        return None
    folder = archive.script or found.folder
    if not name or name.startswith("djl_python."):
        return folder / SCRIPT if (folder / SCRIPT).is_file() else None
    if name.startswith(MODEL_DIR):
        steps = Path(name).relative_to(MODEL_DIR).parts
        is_wrapped = steps[: len(archive.stepped_into)] == archive.stepped_into
        path = archive.root.joinpath(*steps[len(archive.stepped_into) * is_wrapped :])
    else:
        path = folder / (name if name.endswith(".py") else f"{name.replace('.', '/')}.py")
    if name.startswith("/") != name.startswith(MODEL_DIR) or ".." in name or not path.is_file():
        raise LoadError(
            f"{found.name('entryPoint')} names no file of the archive. Put the code there, or give "
            "its address as `script`."
        )
    return path


def is_the_handler(path: Path, found: Properties) -> bool:
    """Whether the script serves requests. If it lacks the function, LMI uses a built-in handler."""
    if (name := found.option("entryPoint")) == _USUAL:
        return False
    return name not in (None, _ASYNC) or outline.may_define(
        path, found.option("handler") or "handle"
    )


def built_in(found: Properties, config: Mapping[str, Any]) -> tuple[str, str | None]:
    """Return the module that serves the model and, for rolling batch, LMI's choice of backend."""
    asked = found.option("rolling_batch")
    if found.is_on("async_mode") or found.option("entryPoint") == _ASYNC:
        return "asynchronous", None
    is_dynamic = "batch_size" in found.values and options.batch_size(found) > 1
    if asked == "disable" or (is_dynamic and not found.is_before(27)):
        return "pipeline", None
    if asked in _BACKENDS:
        return "rolling", _backend(found, config)
    if found.is_before(27):
        return ("rolling", _backend(found, config)) if asked else ("pipeline", None)
    if not any(str(each).endswith(_GENERATING) for each in config.get("architectures") or ()):
        return "pipeline", None
    if found.release is None and not (asked and uses_mpi(found)):
        raise LoadError(
            "LMI's releases answer differently for these settings: up to 0.34 they are greedy "
            "unless a request asks otherwise, and from 0.35 they sample. Set `image` to the "
            f"endpoint's, such as {EXAMPLE}. Or choose, with option.rolling_batch=vllm for the "
            "first or option.async_mode=true for the second, which can also be "
            "OPTION_ROLLING_BATCH and OPTION_ASYNC_MODE in `env`."
        )
    if found.release and found.release >= 35:
        return "asynchronous", None
    return "rolling", _backend(found, config)


def uses_mpi(found: Properties) -> bool:
    return found.values.get("engine") == "MPI" or found.is_on("mpi_mode")


def _backend(found: Properties, config: Mapping[str, Any]) -> str:
    if found.release and found.release >= 33:  # 0.33 removed the other backends.
        return "vllm"
    if (backend := found.option("rolling_batch")) not in _BACKENDS:
        backend = "lmi-dist" if _defaults_to_lmi_dist(found, config) else "scheduler"
    if backend == "scheduler" and found.is_before(25):
        raise LoadError(
            "This model ran on LMI's scheduler, which before 0.25 could lose the spaces between "
            "words and miss the end of a text. Set option.rolling_batch=lmi-dist."
        )
    return backend


def _defaults_to_lmi_dist(found: Properties, config: Mapping[str, Any]) -> bool:
    def holds(table: Mapping[int, str], name: object) -> bool:
        return any(name in table[since].split() for since in table if not found.is_before(since))

    architecture = next(iter(config.get("architectures") or ()), None)
    if found.is_before(28) and uses_mpi(found) and holds(_LISTED_ARCHITECTURES, architecture):
        return True
    return not found.is_before(30) or holds(_LISTED_TYPES, config.get("model_type"))
