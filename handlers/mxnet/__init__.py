"""The MXNet container's family of the script contract."""

import logging
import os
from typing import TYPE_CHECKING, Any

from ...configs import LoadError
from .. import imports, usercode
from ..contract import Archive, Placement
from ..sagemaker import entry
from ..sagemaker.contract import ScriptContract
from . import compatibility

if TYPE_CHECKING:
    from ..sagemaker.defaults import Defaults

log = logging.getLogger("rehost")

CHECKPOINT = ("model-symbol.json", "model-0000.params", "model-shapes.json")
_ACCELERATOR = "SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT"


class MxnetContract(ScriptContract):
    name = "mxnet"

    def detect(self, archive: Archive) -> str | None:
        if archive.from_hub:
            return None
        script = entry.peek(archive)
        if script and "mxnet" in usercode.outline(script).imports:
            return f"{script.name} imports mxnet"
        files = archive.with_suffix("-symbol.json", ".params")
        return f"the archive holds {files[0].name}" if files else None

    def check(self, archive: Archive) -> dict[str, Any]:
        if self.script(archive) is None:
            require_checkpoint(archive)
        return super().check(archive)

    def runtime(self, archive: Archive) -> tuple[str, str] | None:
        # Its wheel asks for numpy 1, which an ordinary install would force on every model.
        return "mxnet", "pip install --no-deps mxnet==1.9.1"

    def defaults(self, archive: Archive, placement: Placement) -> "Defaults":
        # Scripts test this too, and would then call a function that only Amazon's build has.
        if os.environ.pop(_ACCELERATOR, None) == "true":
            log.warning("Elastic Inference does not exist here, so %s is ignored.", _ACCELERATOR)
        for name in ("CPU_WORKER", "CPU_PRIORITY", "KVSTORE_REDUCTION"):
            os.environ.setdefault(f"MXNET_{name}_NTHREADS", "1")
        if "OMP_NUM_THREADS" not in archive.env and archive.args.cpus is None:
            os.environ["OMP_NUM_THREADS"] = "1"
        from .defaults import MxnetDefaults

        return MxnetDefaults(archive, placement)

    def prepare_imports(self) -> None:
        imports.around_import("mxnet", compatibility.old_numpy_names)


def require_checkpoint(archive: Archive) -> None:
    for name in CHECKPOINT:
        if not (archive.root / name).is_file():
            raise LoadError(
                f"{name} is missing. Without a model_fn, the archive needs {', '.join(CHECKPOINT)} "
                "at its top level."
            )


CONTRACT = MxnetContract()
