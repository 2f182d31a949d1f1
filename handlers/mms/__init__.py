"""Multi Model Server and TorchServe handlers: `handle(data, context)`, from a folder or a .mar."""

from pathlib import Path
from typing import Any

from ...configs import ModelArgs
from ...sources.workspace import Workspace
from .. import usercode
from ..contract import Archive, Placement
from ..interface import Handler
from ..sagemaker import entry
from ..sagemaker.contract import ContainerContract
from . import manifest


class MmsContract(ContainerContract):
    name = "mms"

    def detect(self, archive: Archive) -> str | None:
        if (archive.root / manifest.PATH).is_file():
            return f"the archive has {manifest.PATH}"
        if archive.from_hub:
            return None
        if archive.env.get("SAGEMAKER_HANDLER"):
            return "SAGEMAKER_HANDLER is set"
        script = entry.peek(archive)
        if script and not manifest.defines_handle(script):
            return None
        found = manifest.candidates(archive)
        return f"{found[0].name} has a handle(data, context)" if found else None

    def script(self, archive: Archive) -> Path | None:
        return manifest.entry_point(archive).file

    def check(self, archive: Archive) -> dict[str, Any]:
        point = manifest.entry_point(archive)
        if point.file:
            usercode.parse(point.file)
        return {"hooks": [f"{point.module}:{point.function or 'handle'}"]}

    def configure(self, archive: Archive) -> ModelArgs:
        config = manifest.yaml_config(archive)
        batch = {"max_size": config.get("batchSize"), "max_wait_ms": config.get("maxBatchDelay")}
        own = {
            "batch": {key: value for key, value in batch.items() if value is not None},
            "timeout_s": config.get("responseTimeout"),
            "replicas": config.get("minWorkers"),
        }
        return super().configure(archive).with_defaults({k: v for k, v in own.items() if v})

    def requirements_file(self, archive: Archive) -> Path | None:
        if name := manifest.read(archive)["model"].get("requirementsFile"):
            return archive.root / Path(name).name
        return super().requirements_file(archive)

    def load(self, archive: Archive, placement: Placement, workspace: Workspace) -> Handler:
        from .handler import ServiceHandler

        self.enter_container(archive, placement)
        return ServiceHandler(archive, placement)


CONTRACT = MmsContract()
