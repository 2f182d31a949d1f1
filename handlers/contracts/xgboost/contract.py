import re

from ....configs import ConfigError, LoadError
from ...planning.archive import Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract
from ...planning.plan import Recipe
from ..container import entry, offered, signatures, variables
from ..container.recipes import container_recipe, script_recipe
from . import PACKAGE, TRAINING_MODULES, files, release


class XgboostContract(Contract):
    name = "xgboost"
    order = 1100

    def detect(self, archive: Archive) -> str | None:
        script, saved = entry.peek(archive), files.boosters(archive)
        if script is None:
            found = saved or files.by_name(archive)
            return f"{found[0].name} is an XGBoost model" if found else None
        script_outline, text = outline.of(script), script.read_text(errors="replace")
        if PACKAGE in script_outline.imports:
            return f"{script.name} imports {PACKAGE}"
        has_booster = saved or ("xgboost" in script_outline.imports and "Booster" in text)
        if not has_booster or re.search(r"XGB[A-Z]|inplace_predict", text):
            return None
        # Claim the script only if it relies on this container's default hooks for a DMatrix.
        # Otherwise it may be from another container.
        needs_matrix = "input_fn" not in script_outline.names and "DMatrix" not in text
        gives_matrix = "predict_fn" not in script_outline.names and "DMatrix" in text
        if "transform_fn" not in script_outline.names and (needs_matrix or gives_matrix):
            return f"{script.name} leaves a Booster's input to the default hooks"
        return None

    def fallback(self, archive: Archive) -> str | None:
        found = [] if entry.peek(archive) else files.wrappers(archive)
        return f"{found[0].name} holds an XGBoost model" if found else None

    def recipe(self, archive: Archive) -> Recipe:
        script = entry.find(archive) if _runs_a_script(archive) else None
        if script:
            lacking = offered.problems(script, PACKAGE, ("constants", "encoder", *TRAINING_MODULES))
            recipe = script_recipe(archive, "xgboost.scripts")
            recipe.report.problems += [*lacking, *signatures.problems(script)]
            if not outline.may_define(script, "model_fn"):
                raise LoadError(
                    f"{script.name} must define model_fn. To serve the model without it, as the "
                    'built-in algorithm, set SAGEMAKER_PROGRAM to "" in `env`.'
                )
        else:
            recipe = _algorithm_recipe(archive)
        if not recipe.packages.requirements_file:  # A requirements file may pin another xgboost.
            recipe.report.problems += release.unreadable(archive, by_script=bool(script))
        if limit := variables.whole_number(archive.env, "MAX_CONTENT_LENGTH"):
            recipe.settings["max_body_mb"] = limit / 1e6
        recipe.packages.needed = ["xgboost", "scipy", "protobuf"]
        return recipe


def _runs_a_script(archive: Archive) -> bool:
    """Whether to use a script. The container ran one only if SAGEMAKER_PROGRAM named it."""
    if "SAGEMAKER_PROGRAM" in archive.env:
        return bool(archive.env["SAGEMAKER_PROGRAM"])
    is_named = archive.script and "SAGEMAKER_SUBMIT_DIRECTORY" not in archive.env
    return bool(is_named or "sagemaker-xgboost" not in (archive.options.image or ""))


def _algorithm_recipe(archive: Archive) -> Recipe:
    variables.refuse_for_scripts(archive.env)
    if archive.env.get("SM_MODEL_DIR", entry.MODEL_DIR).rstrip("/") != entry.MODEL_DIR:
        raise ConfigError("args.env.SM_MODEL_DIR is not supported. Point `source` at that folder.")
    unused = []
    if script := entry.peek(archive):
        unused.append(
            f"{script.name} is not used, as in the container. To use it, set SAGEMAKER_PROGRAM to "
            f"{script.name} in `env`."
        )
    try:
        if not archive.image_version:
            release.require_agreement(archive)
        warnings = [*unused, *_algorithm_warnings(archive)]
    except LoadError as error:
        raise LoadError(" ".join([*unused, str(error)])) from None
    recipe = container_recipe(archive, "xgboost.algorithm", None)
    recipe.packages.requirements_file, recipe.packages.preload = None, ["xgboost"]
    recipe.report.warnings = warnings
    return recipe


def _algorithm_warnings(archive: Archive) -> list[str]:
    served, found = files.served(archive), []
    if others := [path.name for path in files.at_top(archive) if path not in served]:
        found.append(
            f"Only {', '.join(p.name for p in served)} is served, not {', '.join(others)}."
        )
    image = release.of(archive)
    if not archive.image_version:
        found.append(
            f"Replies are laid out as by the image {release.name(image)}, a guess from the model's "
            "file. For another layout, set `image`."
        )
    if image < release.SELECTS_OUTPUT and archive.env.get(release.OUTPUT_VARIABLE):
        found.append(f"{release.OUTPUT_VARIABLE} has no effect, as in the image.")
    return found


CONTRACT = XgboostContract()
