import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....configs import LoadError
from ...planning.archive import Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract, Conventions
from ...planning.plan import Recipe
from ...runtimes import TENSORFLOW_PACKAGES, custom_ops
from ..container import entry, variables
from ..container.recipes import container_recipe
from . import bundles

_HOOKS = ("handler", "input_handler", "output_handler")
_UNIVERSAL = ("SAGEMAKER_MULTI_MODEL_UNIVERSAL_BUCKET", "SAGEMAKER_MULTI_MODEL_UNIVERSAL_PREFIX")


def _fetch_settings(env: Mapping[str, str]) -> dict[str, Any]:
    """Set `script` to the code that a multi-model endpoint's archives share, if there is any."""
    bucket, prefix = map(env.get, _UNIVERSAL)
    return {"script": f"s3://{bucket}/{prefix}"} if bucket and prefix else {}


def _addresses(env: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(_UNIVERSAL[0], script) for script in _fetch_settings(env).values()]


class TensorFlowContract(Contract):
    name = "tensorflow"
    order = 700
    conventions = Conventions(
        public_variables=(bundles.DEFAULT_VARIABLE, *_UNIVERSAL),
        read_addresses=(_addresses,),
        fetch_settings=_fetch_settings,
    )

    def detect(self, archive: Archive) -> str | None:
        script = _script(archive)
        names = outline.of(script).names
        if not script or names & set(entry.HOOKS) or archive.from_hub:
            return None
        hooks = [hook for hook in _HOOKS if hook in names]
        if "input_handler" in hooks or (hooks and bundles.folders(archive)):
            return f"{script.name} defines {hooks[0]}"
        return None

    def fallback(self, archive: Archive) -> str | None:
        return "the archive holds a SavedModel" if bundles.folders(archive) else None

    def recipe(self, archive: Archive) -> Recipe:
        script = _script(archive)
        if not script and archive.script and not _fetch_settings(archive.env):
            entry.find(archive)  # Raises an error that lists the paths searched.
        _check_hooks(archive, script)
        models = bundles.find(archive)
        is_ambiguous = bundles.default_name(archive, list(models)) is None
        graphs = [folder for versions in models.values() for folder in versions.values()]
        ops = {package for folder in graphs for package in custom_ops.packages(folder)}
        # A multi-model container installed the shared requirements, even for a model's own script.
        code = archive.script if _shares_code(archive) else script and script.parent
        recipe = container_recipe(archive, "tensorflow.handler", script)
        if code and (code / "requirements.txt").is_file():
            recipe.packages.requirements_file = archive.portable(code / "requirements.txt")
        if ((code or archive.root / "code") / "lib").is_dir():
            recipe.packages.requirements_file = None
        recipe.settings |= _settings(archive)
        recipe.packages.needed = [*TENSORFLOW_PACKAGES, "requests", *sorted(ops)]
        recipe.report.hooks = [hook for hook in _HOOKS if hook in outline.of(script).names]
        recipe.report.worker_per_core = False
        recipe.report.warnings = [bundles.no_default(list(models))] if is_ambiguous else []
        return recipe


def _shares_code(archive: Archive) -> bool:
    is_shared = variables.is_multi_model(archive.env) or _fetch_settings(archive.env)
    return bool(archive.script and is_shared)


def _script(archive: Archive) -> Path | None:
    own = archive.root / "code/inference.py"
    return own if _shares_code(archive) and own.is_file() else entry.peek(archive)


def _check_hooks(archive: Archive, script: Path | None) -> None:
    has_one, *has_pair = (script and outline.may_define(script, hook) for hook in _HOOKS)
    if script and (has_one or all(has_pair)):
        _check_calls(script)
        return
    # Beside a SavedModel with no script, other Python files are left over from training, and the
    # image ignored them.
    suspects = [script] if script else [] if bundles.folders(archive) else entry.code_files(archive)
    for path in suspects:
        if hooks := sorted(outline.of(path).functions & set(entry.HOOKS)):
            name = path.name if archive.script else path.relative_to(archive.root)
            raise LoadError(
                f"{path.name} defines {', '.join(hooks)}, which TensorFlow Serving's image never "
                "called. To run those hooks, remove `image` and `contract`, and set "
                f"SAGEMAKER_PROGRAM={name} in `env`."
            )
    if script:
        raise LoadError(
            f"{script.name} must define handler, or both input_handler and output_handler."
        )


def _check_calls(script: Path) -> None:
    """Refuse a script that calls TensorFlow Serving by gRPC or on the fixed port 8501."""
    code = re.sub(r"(?m)(^|\s)#.*", "", script.read_text(errors="replace"))
    imports = outline.imported_through(script)
    if "tensorflow_serving" in imports or (
        "grpc" in imports and re.search(r"\.(grpc_port|channel)\b", code)
    ):
        raise LoadError(
            f"{script.name} calls TensorFlow Serving by gRPC, which rehost does not offer. Post "
            "to context.rest_uri instead, and remove the imports of grpc and tensorflow_serving."
        )
    if re.search(r"(localhost|127\.0\.0\.1):8501", code):
        raise LoadError(
            f"{script.name} names port 8501, which models on one node cannot share. Use "
            "context.rest_uri, or the port in the variable TFS_REST_PORTS."
        )


def _settings(archive: Archive) -> dict[str, Any]:
    def number(name: str, default: int = 0) -> int:
        return variables.whole_number(archive.env, f"SAGEMAKER_{name}", default)

    found: dict[str, Any] = {"workers": number("GUNICORN_WORKERS")}
    gunicorn, nginx = number("GUNICORN_TIMEOUT_SECONDS"), number("NGINX_PROXY_READ_TIMEOUT_SECONDS")
    if gunicorn or nginx:
        found["timeout_s"] = max(gunicorn or 30, nginx or 60)
    if archive.env.get("SAGEMAKER_TFS_ENABLE_BATCHING", "").lower() == "true":
        found["batch"] = {
            "merge": True,
            "max_size": number("TFS_MAX_BATCH_SIZE") or 8,
            "max_wait_ms": number("TFS_BATCH_TIMEOUT_MICROS", 1000) / 1000,
        }
    return {key: value for key, value in found.items() if value}


CONTRACT = TensorFlowContract()
