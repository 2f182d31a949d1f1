import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...planning.addresses import is_outside
from ...planning.archive import Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract, Conventions
from ...planning.plan import Recipe
from ...runtimes.generation.settings import ENGINE_VARIABLE, uses_vllm
from ...worker.repairs.for_transformers import unread_settings
from ..container import entry, hub, signatures
from ..container.recipes import container_recipe, script_recipe
from ..container.variables import refuse
from . import settings

_LIBRARIES = {
    "diffusers", "sagemaker_huggingface_inference_toolkit", "sentence_transformers", "transformers"
}  # fmt: skip
_REFUSED = {
    "AIP_MODE": "is for Vertex AI, whose routes and replies rehost does not give. Remove it.",
    "AIP_STORAGE_URI": "is not read. Remove it, and give the model's files as `source`.",
    **dict.fromkeys(
        ("HF_OPTIMUM_BATCH_SIZE", "HF_OPTIMUM_SEQUENCE_LENGTH"),
        "is for Inferentia, which rehost does not use. Remove it, and serve the model as it was "
        "before it was compiled.",
    ),
}


def _addresses(env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    if is_outside(handler := env.get("HF_DEFAULT_PIPELINE_NAME", "")):
        yield "HF_DEFAULT_PIPELINE_NAME", handler


_NO_VLLM = "asks for vLLM, which runs no pipeline. Remove it, or set `contract` to tgi or lmi."


class HuggingFaceContract(Contract):
    name = "huggingface"
    order = 900
    conventions = Conventions(
        markers=("config.json",),
        hub_scripts=("handler.py", "pipeline.py"),
        public_variables=("HF_MODEL_ID", "HF_MODEL_REVISION", "HF_TASK", "HF_TRUST_REMOTE_CODE"),
        read_addresses=(hub.addresses, _addresses),
    )

    def detect(self, archive: Archive) -> str | None:
        if archive.from_hub:
            return "the source is on the Hub"
        if variable := next((n for n in ("HF_TASK", "HF_MODEL_ID") if archive.env.get(n)), None):
            return f"{variable} is set"
        if handler := _endpoint_handler(archive):
            return f"{handler.name} defines {settings.endpoint_class(handler)}"
        script = entry.peek(archive)
        if script and _leaves_tensors_to_defaults(script):
            return None
        if {"model_type", "architectures"} & hub.config(archive.root).keys():
            return "config.json describes a transformers model"
        if (archive.root / "model_index.json").is_file():
            return "model_index.json describes a diffusers pipeline"
        if script and (used := _LIBRARIES & outline.of(script).imports):
            return f"{script.name} imports {max(used)}"
        return None

    def recipe(self, archive: Archive) -> Recipe:
        refuse(archive.env, _REFUSED)
        if uses_vllm(archive.env):
            refuse(archive.env, {ENGINE_VARIABLE: _NO_VLLM})
        trusted = settings.trusts_remote_code(archive.env)
        # transformers 4.26 and 4.28 need `safetensors` for Hub repositories with no other weights.
        packages = ["torch", "transformers", "ujson>=4.2"]
        packages += ["safetensors"] if archive.from_hub or archive.env.get("HF_MODEL_ID") else []
        if script := _endpoint_handler(archive):
            recipe = container_recipe(archive, "huggingface.endpoint", script)
            recipe.report.hooks = [settings.endpoint_class(script)]
            recipe.report.worker_per_core = False
        else:
            recipe = script_recipe(archive, "huggingface.defaults")
            recipe.report.problems += signatures.problems(archive.located(recipe.script))
        if archive.from_hub and not archive.script and not trusted:
            if recipe.script:
                raise settings.untrusted(Path(recipe.script).name)
            recipe.packages.requirements_file = None  # Installing runs code too.
        if recipe.script is None and not archive.env.get("HF_MODEL_ID"):
            recipe.report.task = settings.task(archive.root, archive.env)
            if _runs_on_the_servers_transformers(archive, recipe):
                recipe.report.problems += unread_settings(hub.config(archive.root))
        # transformers 4 would import a TensorFlow that is installed for other models, and fail.
        recipe.variables = {} if "USE_TF" in archive.env else {"USE_TORCH": "1"}
        recipe.settings |= hub.pinned(archive, archive.env.get("HF_MODEL_ID"))
        recipe.files.read_only = not (recipe.script or trusted)
        recipe.packages.needed, recipe.packages.preload = packages, ["transformers:pipeline"]
        return recipe


def _runs_on_the_servers_transformers(archive: Archive, recipe: Recipe) -> bool:
    options = archive.options
    has_pins = recipe.packages.requirements_file or not isinstance(options.requirements, str)
    return not (archive.image_version or options.python or has_pins)


def _leaves_tensors_to_defaults(script: Path) -> bool:
    """Whether the script's model seems to take tensors, and the script defines no `predict_fn`.

    This toolkit's default `predict_fn` would never pass tensors, so the script is for another one.
    """
    shown, code = outline.of(script), script.read_text(errors="replace")
    if (
        "model_fn" not in shown.names
        or {"predict_fn", "predict_batch_fn", "transform_fn"} & shown.names
    ):
        return False
    # Another package, or a helper, may well make a model that takes text.
    if not {"torch", "transformers"} & shown.imports or shown.imports - sys.stdlib_module_names - {
        "numpy",
        "torch",
        "transformers",
    }:
        return False
    takes_text = r"(?i:pipeline)|inputs['\"]" + ("" if "input_fn" in shown.names else "|okenizer")
    return not re.search(takes_text, code)


def _endpoint_handler(archive: Archive) -> Path | None:
    """Find an Inference Endpoints handler, unless SageMaker's container would run something else.

    That container ignores handler.py and pipeline.py.
    """
    if archive.image_version and not archive.script and hub.config(archive.root):
        return None
    base = archive.script or archive.root
    names = archive.env.get("HF_DEFAULT_PIPELINE_NAME") or "handler.py", "pipeline.py"
    for path in [base] if base.is_file() else [base / name for name in names]:
        if path.is_file() and settings.endpoint_class(path) in outline.of(path).names:
            return path if entry.peek(archive) in (None, path) else None
    return None


CONTRACT = HuggingFaceContract()
