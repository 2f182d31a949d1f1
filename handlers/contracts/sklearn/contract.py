from ...planning.archive import Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract
from ...planning.plan import Recipe
from ..container import entry
from ..sagemaker.contract import family_recipe

_SIGNS = {"flask", "joblib", "sagemaker_containers", "sagemaker_sklearn_container", "sklearn"}


class SklearnContract(Contract):
    name = "sklearn"
    order = 1200

    def detect(self, archive: Archive) -> str | None:
        script = entry.peek(archive)
        signs = _SIGNS & outline.of(script).imports
        if script and signs:
            return f"{script.name} imports {max(signs)}"
        if saved := archive.with_suffix(".joblib"):
            return f"the archive holds {saved[0].name}"
        for path in archive.with_suffix(".pkl", ".pickle", ".sav"):
            with path.open("rb") as file:
                if b"sklearn." in file.read(4096):
                    return f"{path.name} is a pickled scikit-learn model"
        return None

    def recipe(self, archive: Archive) -> Recipe:
        problems = entry.lacking(archive, "scikit-learn", ["model_fn"])
        return family_recipe(archive, "sklearn.defaults", ["scikit-learn"], problems)


CONTRACT = SklearnContract()
