from pathlib import Path

from ....configs import LoadError
from ...planning.archive import Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract
from ...planning.plan import Recipe
from ..container import entry
from ..container.recipes import FORM_PACKAGES, container_recipe
from . import RAW_BODY, artifact
from .artifact import HOOKS

_LATER_IMAGES = {"neomx", "neopytorch", "neotensorflow"}


class NeoContract(Contract):
    name = "neo"
    order = 600
    keys = (RAW_BODY,)
    overrides_image = True

    def detect(self, archive: Archive) -> str | None:
        script_outline = outline.of(entry.peek(archive))
        if archive.from_hub:
            return None
        if "neo_preprocess" in script_outline.names and not script_outline.names & set(entry.HOOKS):
            return "the script defines neo_preprocess"
        libraries = artifact.libraries(archive)
        # A script with SageMaker's hooks may ship a native library of its own.
        own_library = script_outline.names & set(entry.HOOKS) and not script_outline.names & set(
            HOOKS
        )
        if script_outline.imports & _LATER_IMAGES or (libraries and not own_library):
            return (
                f"the archive has the compiled library {libraries[0].name}"
                if libraries
                else "the script imports Neo's packages"
            )
        return None

    def recipe(self, archive: Archive) -> Recipe:
        script = _script(archive)
        script_outline = outline.of(script)
        if later := script_outline.imports & _LATER_IMAGES:
            raise LoadError(
                f"The script imports {min(later)}, which exists only in Neo's later images. "
                f"rehost serves scripts with {' and '.join(HOOKS)}."
            )
        if artifact.inspect(archive).kind != "trees" and not script:
            artifact.image_shape(archive)
        if missing := [hook for hook in HOOKS if script and not outline.may_define(script, hook)]:
            raise LoadError(f"The script must define {' and '.join(missing)}.")
        recipe = container_recipe(archive, "neo.handlers", script)
        recipe.packages.needed = ["dlr==1.6.0", "pillow", *FORM_PACKAGES]
        recipe.packages.replaced.append("dlr")
        recipe.report.hooks = [hook for hook in HOOKS if hook in script_outline.names]
        return recipe


def _script(archive: Archive) -> Path | None:
    files = entry.code_files(archive)
    if program := archive.env.get("SAGEMAKER_PROGRAM"):
        files = [path for path in files if path.name == Path(program).name] or files
    if len(files) > 1:
        files = [path for path in files if set(HOOKS) & outline.of(path).names] or files
    if len(files) > 1 or (archive.script and not files):
        raise LoadError(
            f"A Neo model has one script, and {len(files)} were found "
            f"({', '.join(path.name for path in files)}). Name it in SAGEMAKER_PROGRAM."
        )
    return files[0] if files else None


CONTRACT = NeoContract()
