import ast
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from ...planning.archive import Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract
from ...planning.plan import Recipe
from ..container import entry, guess, signatures
from ..container.recipes import CONVENTIONS, script_recipe

# The stand-in modules that can be inspected before loading, because they import no model library.
_STAND_INS = {
    "sagemaker_containers": "..sklearn.toolkit",
    "sagemaker_inference": ".toolkit",
    "sagemaker_sklearn_container": "..sklearn.toolkit",
}


class GenericContract(Contract):
    name = "sagemaker"
    order = 1300
    conventions = CONVENTIONS

    def detect(self, archive: Archive) -> str | None:
        script = entry.find(archive)
        return script and f"{script.name} shows no sign of a framework's own container"

    def recipe(self, archive: Archive) -> Recipe:
        predicts = ["predict_fn", "transform_fn", "predict_batch_fn"]
        problems = entry.lacking(archive, "generic", ["model_fn"], predicts)
        return family_recipe(archive, "sagemaker.handler", [], problems)


def family_recipe(archive: Archive, loader: str, needed: list[str], problems: list[str]) -> Recipe:
    """Return the recipe for a generic, PyTorch or scikit-learn script.

    These are the three containers whose default input_fn returns an array or a tensor.
    """
    recipe = script_recipe(archive, loader)
    script = archive.located(recipe.script)
    if guess.is_guess(archive):
        guess.refuse_array_or_tensor(script)
    recipe.packages.needed = needed
    recipe.report.problems += [*problems, *signatures.problems(script)]
    recipe.report.problems += _lacking_imports(archive, script)
    return recipe


def _lacking_imports(archive: Archive, script: Path | None) -> Iterator[str]:
    body = outline.parse_or_empty(script).body
    at_top = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    for name in outline.imported_modules(ast.Module(list(at_top), [])):
        package, (module, _, member) = name.partition(".")[0], name.rpartition(".")
        if not script or package not in _STAND_INS or member == "*":
            continue
        if any((folder / package).is_dir() for folder in (script.parent, archive.root)):
            continue  # The model's own copy is used.
        offered = import_module(_STAND_INS[package], __package__).MODULES
        members = offered.get(module, {})
        is_module = any(f"{each}.".startswith(f"{name}.") for each in offered)
        if not (is_module or member in {*members, *members.get("__all__", ())}):
            yield f"rehost does not support {name}. Remove its import."


CONTRACT = GenericContract()
