import sys

from ....configs import LoadError
from ...planning.archive import Archive
from ...planning.detection.contract import Contract
from ...planning.plan import Recipe
from ..container.recipes import container_recipe
from ..container.variables import refuse
from . import integrity

_TRITON = "model_repository/model/serve.pkl"
# The SDK adds itself with no upper bound, which gives a release that cannot read its pickle.
_SDK = ("sagemaker", "sagemaker-core", "sagemaker-mlops", "sagemaker-serve", "sagemaker-train")


class ModelBuilderContract(Contract):
    name = "model-builder"
    order = 400
    overrides_image = True

    def detect(self, archive: Archive) -> str | None:
        found = [name for name in (integrity.PICKLE, _TRITON) if (archive.root / name).is_file()]
        return f"the archive has {found[0]}" if found and not archive.from_hub else None

    def recipe(self, archive: Archive) -> Recipe:
        if (archive.root / _TRITON).is_file():
            raise LoadError("This archive was built for Triton, which rehost does not replace.")
        if archive.script:
            raise LoadError("A ModelBuilder archive's code is in serve.pkl. Remove `script`.")
        content = integrity.verified_pickle(archive)
        _require_a_model(archive, content)
        # Its inference.py is the SDK's, and only unpickles serve.pkl.
        recipe = container_recipe(archive, "model_builder.handler", script=None)
        recipe.packages.needed = ["cloudpickle"]
        recipe.packages.replaced += _SDK
        built, chosen = integrity.built_on(archive), archive.options.python
        if not built or "/" in (chosen or ""):  # The worker compares an interpreter's version.
            return recipe
        running = integrity.minor(chosen or sys.version)
        if integrity.holds_bytecode(content):
            if built != running and (chosen or int(built.partition(".")[2]) < 8):
                raise integrity.other_bytecode(built, running)
            # Also if it is the server's, so that no library takes the model to another Python.
            recipe.settings["python"] = built
        elif built != running:
            warning = f"The archive was built on Python {built}, and runs on Python {running}."
            recipe.report.warnings.append(warning)
        return recipe


def _require_a_model(archive: Archive, content: bytes) -> None:
    orchestrator = "a custom orchestrator, which rehost does not run. Put its code in a script."
    refuse(archive.env, {"SAGEMAKER_INFERENCE_CODE_DIRECTORY": f"is for {orchestrator}"})
    if b"sagemaker.serve.spec.inference_base" in content:
        raise LoadError(f"This archive holds {orchestrator}")
    if archive.env.get("MLFLOW_MODEL_FLAVOR"):
        return
    if integrity.holds_only_a_schema(content):
        raise LoadError(
            "serve.pkl holds a schema and no model. For an MLflow model, copy "
            "MLFLOW_MODEL_FLAVOR into `env`; TensorFlow Serving archives are not supported."
        )
    is_xgboost = (archive.root / "code/model.json").is_file() and b"InferenceSpec" not in content
    if is_xgboost and "." not in archive.env.get("MODEL_CLASS_NAME", ""):
        raise LoadError("An XGBoost archive needs the endpoint's MODEL_CLASS_NAME in `env`.")


CONTRACT = ModelBuilderContract()
