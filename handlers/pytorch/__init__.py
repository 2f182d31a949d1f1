"""The PyTorch container's family of the script contract."""

from typing import TYPE_CHECKING

from .. import imports, usercode
from ..contract import Archive, Placement
from ..sagemaker import entry
from ..sagemaker.contract import ScriptContract

if TYPE_CHECKING:
    from ..sagemaker.defaults import Defaults


class PyTorchContract(ScriptContract):
    name = "pytorch"

    def detect(self, archive: Archive) -> str | None:
        script = entry.peek(archive)
        if (
            script
            and {"torch", "sagemaker_pytorch_serving_container"} & usercode.outline(script).imports
        ):
            return f"{script.name} imports torch"
        weights = archive.with_suffix(".pt", ".pth")
        return f"the archive holds {weights[0].name}" if weights else None

    def defaults(self, archive: Archive, placement: Placement) -> "Defaults":
        from .defaults import PyTorchDefaults

        return PyTorchDefaults(archive, placement)

    def prepare_imports(self) -> None:
        imports.stand_in("sagemaker_pytorch_serving_container", _toolkit)


def _toolkit() -> imports.Modules:
    from .toolkit import MODULES

    return MODULES


CONTRACT = PyTorchContract()
