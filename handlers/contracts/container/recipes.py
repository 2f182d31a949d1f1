"""The part of a recipe that all the SageMaker contracts share."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from ...planning.addresses import is_outside
from ...planning.archive import MODEL, SCRIPT, Archive
from ...planning.detection import outline
from ...planning.detection.contract import Conventions
from ...planning.plan import Packages, Recipe, Report
from . import entry, variables


def _addresses(env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    directory = env.get("SAGEMAKER_SUBMIT_DIRECTORY", "").removeprefix("file://")
    if variables.outside_script(env) or is_outside(directory):
        yield "SAGEMAKER_SUBMIT_DIRECTORY", directory
    if is_outside(program := env.get("SAGEMAKER_PROGRAM", "")):
        yield "SAGEMAKER_PROGRAM", program


CONVENTIONS = Conventions(
    markers=("code/", "inference.py"),
    model_archives=("model.tar.gz",),
    other_archives=("sourcedir.tar.gz", "output.tar.gz"),  # from a training job
    code_beside=(
        ("model.tar.gz", "sourcedir.tar.gz"),
        ("output/model.tar.gz", "source/sourcedir.tar.gz"),
    ),
    hub_scripts=("code/inference.py",),
    public_variables=(
        "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT",
        "SAGEMAKER_HANDLER",
        "SAGEMAKER_PROGRAM",
        "SAGEMAKER_SUBMIT_DIRECTORY",
        "USE_GPU",
        *variables.SETTINGS,
    ),
    multi_model_variables=(("SAGEMAKER_MULTI_MODEL", "true"),),
    transform_variables=(("SAGEMAKER_BATCH", "true"),),
    archive_folders=("/opt/ml",),
    read_addresses=(_addresses,),
    fetch_settings=variables.fetch_settings,
    find_script=entry.peek,
)
FORM_PACKAGES = ("starlette", "python-multipart")
_TOOLKITS = (
    "sagemaker-containers",
    "sagemaker-huggingface-inference-toolkit",
    "sagemaker-inference",
    "sagemaker-pytorch-inference",
    "sagemaker-sklearn-container",
    "sagemaker-xgboost-container",
)

# These containers ran `pip install .` in the script's folder.
_INSTALL_THE_CODE = ("sklearn.", "xgboost.")


def container_recipe(archive: Archive, loader: str, script: Path | None) -> Recipe:
    fixed_paths = {entry.MODEL_DIR: f"{MODEL}/."}
    if archive.script:
        fixed_paths[entry.CODE_DIR] = f"{SCRIPT}/."
    requirements = archive.portable(_requirements_file(archive, script))
    return Recipe(
        loader=loader,
        fixed_paths=fixed_paths,
        script=archive.portable(script),
        settings=variables.settings(archive.env),
        packages=Packages(requirements_file=requirements, replaced=[*_TOOLKITS]),
        report=Report(worker_per_core=not variables.is_multi_model(archive.env)),
    )


def script_recipe(archive: Archive, loader: str) -> Recipe:
    """Return the recipe for a script with hooks such as `model_fn`, or a model with no script."""
    variables.refuse_for_scripts(archive.env)
    script = entry.find(archive)
    script_outline = outline.of(script)
    if script:
        entry.check_combination(script_outline.functions, script.name)
    recipe = container_recipe(archive, loader, script)
    recipe.report.hooks = [hook for hook in entry.HOOKS if hook in script_outline.names]
    recipe.has_execution_parameters = "execution_parameters_fn" in script_outline.names
    if script and loader.startswith(_INSTALL_THE_CODE) and (script.parent / "setup.py").is_file():
        recipe.packages.project = archive.portable(script.parent)
    return recipe


def own_container_recipe(archive: Archive, loader: str, code: Path, script: Path | None) -> Recipe:
    """Return the recipe for a model whose folder `code` has its own web application or server."""
    recipe = container_recipe(archive, loader, script)
    place = str(archive.portable(code))
    # Such code often joins "/opt/ml/" and "model". Mapping /opt/ml to the parent folder works
    # because the worker's model folder is also named "model".
    recipe.fixed_paths |= {"/opt/ml": f"{MODEL}/..", entry.CODE_DIR: place, "/opt/program": place}
    recipe.has_execution_parameters = True
    if (code / "requirements.txt").is_file():
        recipe.packages.requirements_file = f"{place}/requirements.txt"
    return recipe


def _requirements_file(archive: Archive, script: Path | None) -> Path | None:
    folders = [archive.root / "code", archive.root]
    # Ignore the requirements beside a single-file `script`: they are often for development only.
    if script and script != archive.script:
        folders.insert(0, script.parent)
    return next(filter(Path.is_file, (folder / "requirements.txt" for folder in folders)), None)
