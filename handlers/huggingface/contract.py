import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ... import sources
from ...configs import LoadError
from ...sources import layout
from ...sources.workspace import Workspace
from .. import imports, usercode
from ..contract import Archive, Placement
from ..interface import Handler
from ..sagemaker import entry
from ..sagemaker.contract import ScriptContract
from . import settings

_LIBRARIES = {
    "diffusers", "sagemaker_huggingface_inference_toolkit", "sentence_transformers", "transformers"
}  # fmt: skip


class HuggingFaceContract(ScriptContract):
    name = "huggingface"

    def detect(self, archive: Archive) -> str | None:
        if archive.from_hub:
            return "the source is on the Hub"
        if variable := next((n for n in ("HF_TASK", "HF_MODEL_ID") if archive.env.get(n)), None):
            return f"{variable} is set"
        if _endpoint_handler(archive):
            return "handler.py defines EndpointHandler"
        if {"model_type", "architectures"} & settings.config(archive.root).keys():
            return "config.json describes a transformers model"
        if (archive.root / "model_index.json").is_file():
            return "model_index.json describes a diffusers pipeline"
        script = entry.peek(archive)
        if script and (used := _LIBRARIES & usercode.outline(script).imports):
            return f"{script.name} imports {max(used)}"
        return None

    def script(self, archive: Archive) -> Path | None:
        script = _endpoint_handler(archive) or entry.find(archive)
        if script and archive.from_hub and not archive.script:
            _require_trust(archive, script.name)
        return script

    def requirements_file(self, archive: Archive) -> Path | None:
        # Installing runs code too.
        if archive.from_hub and not archive.script and not settings.trusts_remote_code(archive.env):
            return None
        return super().requirements_file(archive)

    def check(self, archive: Archive) -> dict[str, Any]:
        settings.trusts_remote_code(archive.env)
        if _endpoint_handler(archive):
            usercode.parse(self.script(archive) or Path())
            return {"hooks": ["EndpointHandler"]}
        facts = super().check(archive)
        if self.script(archive) is None and not archive.env.get("HF_MODEL_ID"):
            facts["task"] = settings.task(archive.root, archive.env)
        return facts

    def load(self, archive: Archive, placement: Placement, workspace: Workspace) -> Handler:
        from ..sagemaker.handler import ScriptHandler
        from .defaults import HuggingFaceDefaults
        from .endpoint import EndpointAdapter

        self.enter_container(archive, placement)
        if "USE_TF" not in archive.env:
            # transformers 4 would import a TensorFlow that is installed for other models, and fail.
            os.environ.setdefault("USE_TORCH", "1")
        script = self.script(archive)
        if script and _endpoint_handler(archive):
            return EndpointAdapter(script, archive)
        model_dir = archive.root
        multi_model = archive.env.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"
        if (repository := archive.env.get("HF_MODEL_ID")) and not multi_model:
            model_dir = _download(repository, archive, workspace)
            if script is None and (remote := model_dir / "code/inference.py").is_file():
                _require_trust(archive, remote.name)
                usercode.lead_import_path(remote.parent)
                script = remote
        defaults = HuggingFaceDefaults(archive, placement)
        defaults.model_dir = model_dir
        return ScriptHandler(script and usercode.import_file(script), defaults, archive, placement)

    def prepare_imports(self) -> None:
        imports.stand_in("sagemaker_huggingface_inference_toolkit", _toolkit)
        imports.around_import("transformers.pipelines", _restore_removed_tasks)


def _endpoint_handler(archive: Archive) -> Path | None:
    """SageMaker runs inference.py and ignores handler.py, so the former wins."""
    base = archive.script or archive.root
    path = base if base.is_file() else base / "handler.py"
    defined = path.is_file() and "EndpointHandler" in usercode.outline(path).names
    return path if defined and entry.peek(archive) in (None, path) else None


def _require_trust(archive: Archive, file_name: str) -> None:
    if not settings.trusts_remote_code(archive.env):
        raise LoadError(
            f"The Hub repository has code of its own ({file_name}). Read it, then set "
            "HF_TRUST_REMOTE_CODE to true in `env` to run it."
        )


def _download(repository: str, archive: Archive, workspace: Workspace) -> Path:
    if Path(repository).is_dir():  # As in HF_MODEL_ID=/opt/ml/model.
        return Path(repository).absolute()
    folder = sources.fetch(f"hf://{repository}", archive.env, archive.max_bytes)
    return workspace.mirror(layout.entries(folder), workspace.path / "hub")


@contextmanager
def _restore_removed_tasks(module: ModuleType) -> Iterator[None]:
    yield
    import transformers

    if not transformers.__version__.startswith("4."):
        from .tasks import restore

        restore(module)


def _toolkit() -> imports.Modules:
    from .toolkit import MODULES

    return MODULES
