from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from ....configs import ConfigError, LoadError
from ...planning.archive import MODEL, Archive
from ...planning.detection import families, outline, registry
from ...planning.detection.contract import Contract, Conventions
from ...planning.libraries import images
from ...planning.plan import Recipe
from ..container import entry
from ..container.variables import is_multi_model
from . import recipes, variables

_FILE = "MLmodel"
_NEED_JAVA = ("mlflow.h2o", "mlflow.johnsnowlabs", "mlflow.spark")
# The keys of the python_function flavor that name what its loader opens.
_PATH_KEYS = ("data", "model_path", "python_model")
# If code/inference.py defines one of these names, it is a script for another server rather than
# code that the MLflow model uses.
_SCRIPT_HOOKS = {*entry.HOOKS, "handle", "handler", "input_handler"}


class MlflowContract(Contract):
    name = "mlflow"
    order = 460
    conventions = Conventions(markers=(_FILE,), public_variables=variables.PUBLIC)
    overrides_image = True

    def detect(self, archive: Archive) -> str | None:
        name, has_file = archive.options.image, (archive.root / _FILE).is_file()
        is_from_mlflow_client = bool(name) and variables.are_of_client(archive.env)
        if archive.from_hub or archive.script or not (has_file or is_from_mlflow_client):
            return None
        family = images.read(name, contract_is_named=True).contract if name else None
        if family not in (None, self.name):  # Another contract's image served this model.
            return None
        is_sure = has_file and (is_from_mlflow_client or family)
        if not is_sure and self._fits_another_server(archive):
            return None
        return f"the archive has {_FILE}" if has_file else "MLflow's client made the endpoint"

    def _fits_another_server(self, archive: Archive) -> bool:
        """An MLflow model may be packed for TorchServe, for MLServer, or with a script."""
        others = (each for each in registry.contracts().values() if each is not self)
        return (
            _has_script(archive)
            or families.is_at_top(archive)
            or any(each.overrides_image and each.detect(archive) for each in others)
        )

    def advice(self, archive: Archive) -> str | None:
        below = [path.parent.name for path in sorted(archive.root.glob(f"*/{_FILE}"))]
        if not below or (archive.root / _FILE).exists() or archive.script or entry.peek(archive):
            return None
        return f"The folder {below[0]} is an MLflow model. Give that folder alone as `source`."

    def recipe(self, archive: Archive) -> Recipe:
        if archive.script:
            raise ConfigError(
                "MLflow's server runs no script. Remove `script`, or set `contract: sagemaker` to "
                "serve the model through its hooks."
            )
        if archive.from_hub:
            raise ConfigError("Loading an MLflow model runs its code, so download it first.")
        variables.refuse_other_servers(archive.env)
        model = _read(archive)
        recipe = Recipe("mlflow.handler", {entry.MODEL_DIR: f"{MODEL}/."})
        release = recipes.set_environment(recipe, archive, model)
        version = images.numbers(release)
        recipe.settings |= variables.settings(archive.env, version)
        recipe.parsed = {"uses_flask": version < variables.FIRST_WITHOUT_FLASK}
        recipe.packages.preload = ["mlflow.pyfunc.scoring_server"]
        recipe.report.worker_per_core = not is_multi_model(archive.env)
        recipe.report.warnings += [
            f"MLflow {release} does not read {name}, so that has no effect."
            for name in variables.unread(archive.env, version)
        ]
        return recipe


def _has_script(archive: Archive) -> bool:
    if not (script := entry.peek(archive)):
        return False
    return bool(_SCRIPT_HOOKS & outline.of(script).names) or outline.may_define(script, "model_fn")


def _read(archive: Archive) -> dict[str, Any]:
    """Read the MLmodel file, and check that MLflow's Python server can load the model."""
    if not (archive.root / _FILE).is_file():
        raise LoadError(
            f"An MLflow model has the file {_FILE} at its top, and {archive.options.source} lacks "
            "it. Give the folder that MLflow saved, or an archive of it, as `source`."
        )
    model = recipes.read_yaml(archive.root / _FILE)
    flavors = model["flavors"] if isinstance(model.get("flavors"), dict) else {}
    flavor = flavors.get("python_function")
    if not (isinstance(flavor, dict) and (loader := flavor.get("loader_module"))):
        raise LoadError(
            f"{_FILE} has no python_function flavor, and MLflow's Python server answers no other. "
            f"Its flavors are: {', '.join(flavors) or 'none'}. Save the model with that flavor, or "
            "start a server of your own with `command`."
        )
    if loader in _NEED_JAVA:
        raise LoadError(
            f"The flavor {loader} needs Java, which rehost does not run. Install Java and MLflow "
            "on the nodes, and start `mlflow models serve` with `command`."
        )
    if str(loader).startswith("databricks.feature_"):
        raise LoadError(
            "The model looks up its inputs in Databricks' feature store, which MLflow's server "
            "cannot. Give the model that it wraps, in data/feature_store/raw_model, as `source`."
        )
    for name in _named_files(flavor):
        if not (archive.root / name).exists():
            raise LoadError(
                f"{_FILE} names {name}, which is missing. Copy the model's whole folder."
            )
    return model


def _named_files(flavor: dict[str, Any]) -> Iterator[str]:
    yield from (str(flavor[key]) for key in _PATH_KEYS if flavor.get(key))
    # The recorded path is from the machine that saved the model, so use only its file name.
    if code := flavor.get("model_code_path"):
        yield PurePosixPath(code).name
    if isinstance(artifacts := flavor.get("artifacts"), dict):
        yield from (e["path"] for e in artifacts.values() if isinstance(e, dict) and "path" in e)


CONTRACT = MlflowContract()
