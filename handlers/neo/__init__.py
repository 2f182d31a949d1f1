"""Models compiled by SageMaker Neo, on the DLR runtime."""

from pathlib import Path
from typing import Any

from ...configs import LoadError
from ...sources.workspace import Workspace
from .. import imports, usercode
from ..contract import Archive, Placement
from ..interface import Handler
from ..sagemaker import entry
from ..sagemaker.contract import ContainerContract
from . import artifact

HOOKS = ("neo_preprocess", "neo_postprocess")
_LATER_IMAGES = {"neomx", "neopytorch", "neotensorflow"}


class NeoContract(ContainerContract):
    name = "neo"
    replaced_packages = (*ContainerContract.replaced_packages, "dlr")

    def detect(self, archive: Archive) -> str | None:
        outline = usercode.outline(entry.peek(archive))
        if archive.from_hub:
            return None
        if "neo_preprocess" in outline.names and not outline.names & set(entry.HOOKS):
            return "the script defines neo_preprocess"
        libraries = artifact.libraries(archive)
        # A script with SageMaker's hooks may ship a native library of its own.
        own_library = outline.names & set(entry.HOOKS) and not outline.names & set(HOOKS)
        if outline.imports & _LATER_IMAGES or (libraries and not own_library):
            return (
                f"the archive has the compiled library {libraries[0].name}"
                if libraries
                else "the script imports Neo's packages"
            )
        return None

    def script(self, archive: Archive) -> Path | None:
        files = entry.code_files(archive)
        if program := archive.env.get("SAGEMAKER_PROGRAM"):
            files = [path for path in files if path.name == Path(program).name] or files
        if len(files) > 1:
            files = [path for path in files if set(HOOKS) & usercode.outline(path).names] or files
        if len(files) > 1 or (archive.script and not files):
            raise LoadError(
                f"A Neo model has one script, and {len(files)} were found "
                f"({', '.join(path.name for path in files)}). Name it in SAGEMAKER_PROGRAM."
            )
        return files[0] if files else None

    def check(self, archive: Archive) -> dict[str, Any]:
        script = self.script(archive)
        if later := usercode.outline(script).imports & _LATER_IMAGES:
            raise LoadError(
                f"The script imports {min(later)}, which exists only in Neo's later images. "
                f"rehost serves scripts with {' and '.join(HOOKS)}."
            )
        kind = artifact.inspect(archive).kind
        if script:
            usercode.parse(script)
        elif kind != "trees":
            artifact.image_shape(archive)
        return {"hooks": [hook for hook in HOOKS if hook in usercode.outline(script).names]}

    def runtime(self, archive: Archive) -> tuple[str, str] | None:
        return "dlr", usercode.extra("neo")

    def load(self, archive: Archive, placement: Placement, workspace: Workspace) -> Handler:
        from . import handlers
        from .runtime import CompiledModel

        self.enter_container(archive, placement)
        script = self.script(archive)
        model = CompiledModel(archive, placement)
        if script:
            return handlers.ScriptedModel(model, usercode.import_file(script), archive)
        if model.kind == "trees":
            return handlers.Trees(model, archive)
        return handlers.ImageClassifier(model, artifact.image_shape(archive))

    def prepare_imports(self) -> None:
        # dlr reports every import and model load to Amazon, and has no switch that works in time.
        imports.stand_in("dlr.counter.phone_home", lambda: {"dlr.counter.phone_home": _SILENT})


class _PhoneHome:
    @staticmethod
    def disable_feature() -> None:
        """Scripts call this, and it is already so."""


_SILENT = {"call_phone_home": lambda function: function, "PhoneHome": _PhoneHome}

CONTRACT = NeoContract()
