"""The scikit-learn container's family of the script contract."""

from typing import TYPE_CHECKING, Any

from ...configs import LoadError
from .. import imports, usercode
from ..contract import Archive, Placement
from ..sagemaker import entry
from ..sagemaker.contract import ScriptContract

if TYPE_CHECKING:
    from ..sagemaker.defaults import Defaults


class SklearnContract(ScriptContract):
    name = "sklearn"

    def detect(self, archive: Archive) -> str | None:
        script = entry.peek(archive)
        signs = {"sklearn", "joblib", "sagemaker_containers"} & usercode.outline(script).imports
        if script and signs:
            return f"{script.name} imports {max(signs)}"
        if saved := archive.with_suffix(".joblib"):
            return f"the archive holds {saved[0].name}"
        for path in archive.with_suffix(".pkl", ".pickle", ".sav"):
            with path.open("rb") as file:
                if b"sklearn." in file.read(4096):
                    return f"{path.name} is a pickled scikit-learn model"
        return None

    def check(self, archive: Archive) -> dict[str, Any]:
        if self.script(archive) is None:
            raise LoadError(
                f"A scikit-learn model needs a script with model_fn. {entry.missing(archive)}"
            )
        return super().check(archive)

    def defaults(self, archive: Archive, placement: Placement) -> "Defaults":
        from .defaults import SklearnDefaults

        return SklearnDefaults(archive, placement)

    def prepare_imports(self) -> None:
        imports.stand_in("sagemaker_containers", _toolkit)


def _toolkit() -> imports.Modules:
    from .toolkit import MODULES

    return MODULES


CONTRACT = SklearnContract()
