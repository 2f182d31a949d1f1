import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...configs import LoadError, ModelArgs
from ...configs.sagemaker import whole_number, with_endpoint_settings
from ...sources.workspace import Workspace
from .. import imports, usercode
from ..contract import Archive, Contract, Placement
from ..interface import Handler
from . import entry

if TYPE_CHECKING:
    from .defaults import Defaults


class ContainerContract(Contract):
    """What holds for every model that ran in a SageMaker container."""

    fixed_path = entry.MODEL_DIR
    replaced_packages = (
        "sagemaker-containers",
        "sagemaker-huggingface-inference-toolkit",
        "sagemaker-inference",
        "sagemaker-pytorch-inference",
    )

    def configure(self, archive: Archive) -> ModelArgs:
        return with_endpoint_settings(archive.args, archive.env)

    def requirements_file(self, archive: Archive) -> Path | None:
        script = self.script(archive)
        folders = [archive.root / "code", archive.root]
        # A lone script often lies in a project whose requirements are for development.
        if script and script != archive.script:
            folders.insert(0, script.parent)
        return next(filter(Path.is_file, (f / "requirements.txt" for f in folders)), None)

    def enter_container(self, archive: Archive, placement: Placement) -> None:
        """Sets the variables and import path that the container had."""
        script = self.script(archive)
        usual = {
            "SM_MODEL_DIR": archive.root,
            "SM_NUM_CPUS": placement.threads,
            "SM_NUM_GPUS": int(placement.gpu),
            "SM_CURRENT_HOST": "algo-1",
            "SAGEMAKER_PROGRAM": script.name if script else "inference.py",
            "SAGEMAKER_SUBMIT_DIRECTORY": script.parent if script else archive.root / "code",
        }
        os.environ.update({k: str(value) for k, value in usual.items() if k not in archive.env})
        if level := whole_number(archive.env, "SAGEMAKER_CONTAINER_LOG_LEVEL"):
            logging.getLogger().setLevel(level)
        usercode.lead_import_path(
            *([script.parent] if script else []), archive.root / "code", archive.root
        )


class ScriptContract(ContainerContract):
    """A script with hooks. A family overrides `detect` and `defaults`."""

    name = "sagemaker"

    def detect(self, archive: Archive) -> str | None:
        script = entry.find(archive)
        return script and f"{script.name} shows no sign of a framework's own container"

    def script(self, archive: Archive) -> Path | None:
        return entry.find(archive)

    def check(self, archive: Archive) -> dict[str, Any]:
        script = self.script(archive)
        if script is None:
            return {"hooks": []}
        usercode.parse(script)
        outline = usercode.outline(script)
        entry.check_combination(outline.functions, script.name)
        return {"hooks": [hook for hook in entry.HOOKS if hook in outline.names]}

    def load(self, archive: Archive, placement: Placement, workspace: Workspace) -> Handler:
        from .handler import ScriptHandler

        self.enter_container(archive, placement)
        script = self.script(archive)
        defaults = self.defaults(archive, placement)
        module = usercode.import_file(script) if script else None
        return ScriptHandler(module, defaults, archive, placement)

    def defaults(self, archive: Archive, placement: Placement) -> "Defaults":
        from .defaults import Defaults

        if self.script(archive) is None:
            raise LoadError(entry.missing(archive))
        return Defaults(archive, placement)

    def prepare_imports(self) -> None:
        if type(self) is ScriptContract:  # Its subclasses bring their own.
            imports.stand_in("sagemaker_inference", _toolkit)


def _toolkit() -> imports.Modules:
    from .toolkit import MODULES

    return MODULES
