from dataclasses import replace

from ...planning.archive import Archive
from ...planning.contract import Contract
from ...planning.plan import Recipe
from ..container import entry, guess, signatures
from ..container.contract import CONVENTIONS, script_recipe


class GenericContract(Contract):
    name = "sagemaker"
    conventions = CONVENTIONS

    def detect(self, archive: Archive) -> str | None:
        script = entry.find(archive)
        return script and f"{script.name} shows no sign of a framework's own container"

    def recipe(self, archive: Archive) -> Recipe:
        predicts = ["predict_fn", "transform_fn", "predict_batch_fn"]
        problems = entry.lacking(archive, "generic", ["model_fn"], predicts)
        return family_recipe(archive, "sagemaker.handler", problems)


def family_recipe(archive: Archive, loader: str, problems: list[str]) -> Recipe:
    """For the three families whose default input_fn gives an array or a tensor."""
    recipe = script_recipe(archive, loader)
    script = archive.located(recipe.script)
    if guess.is_guess(archive):
        guess.refuse_array_or_tensor(script)
    return replace(recipe, problems=[*recipe.problems, *problems, *signatures.problems(script)])


CONTRACT = GenericContract()
