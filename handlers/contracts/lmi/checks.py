"""Checks a model's files, and refuses one that would fail to load or would differ from LMI."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....configs import LoadError
from ...planning.detection import outline
from ..container import hub
from . import modes, options
from .layouts import TYPES
from .properties import EXAMPLE, Properties
from .toolkit import MODULES

_GPU_LIBRARIES = {
    "deepspeed": "DeepSpeed",
    "fastertransformer": "FasterTransformer",
    "lmi_dist": "LMI-Dist",
    "mpi4py": "MPI",
    "tensorrt_llm": "TensorRT-LLM",
    "tensorrt_llm_toolkit": "TensorRT-LLM",
    "torch_neuronx": "Neuron",
    "transformers_neuronx": "Neuron",
}
_FORMATTERS = ("input_formatter", "output_formatter", "prediction_handler", "init_handler")

_TASKS_BY_ENDING = {
    "ForQuestionAnswering": "question-answering",
    "ForTokenClassification": "token-classification",
    "ForSequenceClassification": "text-classification",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "GPT2LMHeadModel": "text-generation",
    "BloomModel": "text-generation",
    "ForConditionalGeneration": "text2text-generation",
    "MTModel": "text2text-generation",
    "EncoderDecoderModel": "text2text-generation",
    "T5WithLMHeadModel": "text2text-generation",
}
_EMBEDDING = ("text_embedding", "text-embedding", "embed")


def refuse_formatters(script: Path) -> None:
    for node in ast.walk(outline.parse_or_empty(script)):
        for decorator in node.decorator_list if isinstance(node, ast.FunctionDef) else ():
            if (name := ast.unparse(decorator).rpartition(".")[2]) in _FORMATTERS:
                raise LoadError(
                    f"{script.name} has a function marked @{name}, which is given LMI's inner "
                    "objects. Remove it and change the callers, or write a handle(inputs)."
                )


def of_script(script: Path, found: Properties, has_vllm: bool) -> None:
    function, imported = found.option("handler") or "handle", outline.imported_through(script)
    if library := next((shown for name, shown in _GPU_LIBRARIES.items() if name in imported), None):
        raise LoadError(
            f"{script.name} imports {library}, which rehost cannot run. Load the model with "
            "transformers alone, or remove the script to use the built-in handler."
        )
    if "vllm" in imported and not has_vllm:
        raise LoadError(f"{script.name} imports vllm. Name the image's release in `requirements`.")
    if modes.uses_mpi(found):
        raise LoadError(
            f"Under MPI, {script.name} ran once for each GPU, and rehost runs it once. If it needs "
            "no other process, set engine=Python and remove option.mpi_mode."
        )
    tree = outline.parse_or_empty(script)
    is_async = any(isinstance(n, ast.AsyncFunctionDef) and n.name == function for n in tree.body)
    is_rolling = found.option("rolling_batch") not in (None, "disable")
    if is_async or is_rolling or found.is_on("async_mode"):
        raise LoadError(
            f"With rolling_batch or async_mode, {function}() speaks LMI's inner protocol, which "
            f"rehost does not. Remove {script.name} to use the built-in handler, or make "
            f"{function}() a plain function that returns an Output, and turn both off."
        )
    for name in outline.imported_modules(tree):
        module, _, member = name.rpartition(".")
        is_there = name in MODULES or member in ("*", *MODULES.get(module, ()))
        if name.startswith("djl_python") and not is_there:
            offered = ", ".join(each.partition(".")[2] for each in MODULES if "." in each)
            raise LoadError(
                f"{script.name} imports {name}, which rehost lacks. It has {offered}. Change the "
                "script, or remove it to use the built-in handler."
            )
    if not outline.may_define(script, function):
        raise LoadError(f"{script.name} has no {function}(inputs). Define it.")


def of_weights(folder: Path, found: Properties) -> None:
    hub.require_weights(
        folder,
        "Point option.model_id at what save_pretrained wrote, or add a model.py with a "
        "handle(inputs).",
    )
    if found.option("task") in _EMBEDDING:
        raise LoadError(
            f"{found.name('task')} asks for LMI's embeddings, which rehost lacks. `contract: tei` "
            "answers the same `inputs` with the model's own pooling."
        )


def of_generation(found: Properties) -> None:
    if (found.option("task") or "auto") not in ("auto", "generate", *_generating_tasks()):
        raise LoadError(
            f"{found.name('task')} does not generate text. Set option.rolling_batch=disable and "
            "remove option.async_mode, so that a pipeline serves it."
        )
    if (found.option("output_formatter") or "json") not in TYPES:
        raise LoadError(f"{found.name('output_formatter')} must be one of {', '.join(TYPES)}.")


def pipeline_task(found: Properties, config: Mapping[str, Any]) -> str:
    options.dtype(found)
    options.refuse(found, dict.fromkeys(("quantize", "quantization"), "needs vLLM. Remove it."))
    architecture = str((config.get("architectures") or [""])[0])
    implied = (task for ending, task in _TASKS_BY_ENDING.items() if architecture.endswith(ending))
    if not (task := found.option("task") or next(implied, None)):
        raise LoadError(f"No task follows from the architecture {architecture!r}. Set option.task.")
    if task == "conversational" or (task == "text-generation" and found.is_before(22)):
        raise LoadError(
            f"transformers no longer has this release's pipeline for {task}. Set an `image` such "
            f"as {EXAMPLE} and option.task=text-generation, or write a model.py."
        )
    return task


def _generating_tasks() -> set[str]:
    return {task for task in _TASKS_BY_ENDING.values() if task.endswith("generation")}
