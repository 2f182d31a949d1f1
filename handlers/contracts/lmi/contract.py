from collections.abc import Iterator, Mapping
from pathlib import Path

from ....configs import Address, ConfigError, LoadError
from ....sources import layout
from ...planning import addresses
from ...planning.archive import Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract, Conventions
from ...planning.plan import Recipe
from ...worker.repairs.for_transformers import unread_settings
from ..container import entry, hub, language_models
from ..container.recipes import FORM_PACKAGES, container_recipe
from . import checks, modes, options, properties
from .properties import EXAMPLE, FILE, SCRIPT, Properties

_DETECTING_VARIABLES = (
    "OPTION_MODEL_ID",
    "OPTION_ROLLING_BATCH",
    "OPTION_ASYNC_MODE",
    "OPTION_ENTRYPOINT",
)
# A built-in handler's requirements often upgrade these packages. rehost skips them, because the
# server's own libraries run the model.
_ENGINE_PACKAGES = ["accelerate", "deepspeed", "flash-attn", "torch", "transformers", "vllm"]


def _addresses(env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for name, key, value in properties.in_variables(env):
        if key in ("option.model_id", "option.s3url"):
            yield from hub.addresses({name: value.strip().rstrip("*")}, name)
        elif key == "option.env":
            listed = addresses.in_variables(properties.listed_variables(value))
            yield from ((name, address) for _, address in listed)
        elif key in ("option.entryPoint", "option.chat_template") and "{" not in value:
            yield from [(name, value)] * addresses.is_outside(value.strip())


class LmiContract(Contract):
    name = "lmi"
    order = 450
    conventions = Conventions(
        markers=(FILE,),
        public_variables=(
            *properties.VARIABLES,
            *properties.FOR_THE_HUB,
            *(f"OPTION_{name.upper()}" for name in sorted(options.READ - {"env"})),
            *(
                f"OPTION_{name.upper()}"
                for name in sorted(options.WITHOUT_BEARING | options.TUNING)
            ),
            "OPTION_ENGINE",
            "SERVING_FAIL_FAST",
            "SERVING_LOAD_MODELS",
        ),
        read_addresses=(_addresses,),
    )

    def detect(self, archive: Archive) -> str | None:
        if variable := next(filter(archive.env.get, _DETECTING_VARIABLES), None):
            return f"{variable} is set"
        top = archive.script or archive.root
        if archive.from_hub and not archive.script:
            return None
        folders = [] if top.is_file() else [top, *filter(Path.is_dir, layout.entries(top))]
        for path in [folder / SCRIPT for folder in folders] or [top]:
            if path.is_file() and "djl_python" in outline.of(path).imports:
                return f"{path.name} imports djl_python"
        # A script with SageMaker's hooks shows that another server ran the archive.
        has_hooks = {*entry.HOOKS} & outline.of(entry.peek(archive)).names
        has_file = any((folder / FILE).is_file() for folder in folders)
        return f"the archive has {FILE}" if has_file and not has_hooks else None

    def recipe(self, archive: Archive) -> Recipe:
        found = properties.read(archive)
        modes.refuse_other_engines(found, archive)
        options.refuse(found, options.REFUSED)
        if (found.folder / "adapters").is_dir():
            raise LoadError("adapters/ is not supported. Merge each into a model of its own.")
        _refuse_another_revision(found, archive)
        if script := modes.script(found, archive):
            checks.refuse_formatters(script)
        if script and not modes.is_the_handler(script, found):
            script = None
        recipe = container_recipe(archive, "lmi.script", script)
        code = archive.script if archive.script and archive.script.is_dir() else found.folder
        listed = code / "requirements.txt"
        recipe.packages.requirements_file = archive.portable(listed) if listed.is_file() else None
        recipe.packages.needed = ["javaproperties", *FORM_PACKAGES]
        recipe.settings.pop("batch", None)  # Any batch settings came from TorchServe's variables.
        # DJL Serving reads no other SageMaker variable for the number of workers.
        if "SAGEMAKER_NUM_MODEL_WORKERS" not in archive.env:
            recipe.settings.pop("workers", None)
        recipe.settings |= options.settings(found)
        if script:
            _add_script(recipe, archive, found, script)
        else:
            _add_built_in(recipe, archive, found)
        return recipe


def _add_script(recipe: Recipe, archive: Archive, found: Properties, script: Path) -> None:
    file, given = archive.located(recipe.packages.requirements_file), archive.options.requirements
    listed = f"{file.read_text(errors='replace') if file else ''} {given}"
    checks.of_script(script, found, has_vllm="vllm" in listed)
    if (found.model_id or "").startswith("s3://"):
        _weights(recipe, archive, found)
    if (size := options.batch_size(found)) > 1:
        recipe.settings["batch"] = {"max_size": size}
        if wait_ms := found.count("max_batch_delay"):
            recipe.settings["batch"]["max_wait_ms"] = wait_ms
    recipe.report.hooks = [f"{script.stem}:{found.option('handler') or 'handle'}"]
    recipe.report.worker_per_core = False


def _add_built_in(recipe: Recipe, archive: Archive, found: Properties) -> None:
    options.refuse(found, options.REFUSED_WITHOUT_SCRIPT)
    folder = _weights(recipe, archive, found)
    checks.of_weights(folder, found)
    config, gpus = hub.config(folder), archive.options.every_key["gpus"] or 0
    mode, backend = modes.built_in(found, config)
    recipe.loader, recipe.parsed = f"lmi.{mode}", {"backend": backend}
    recipe.packages.why_servers = "rehost's own code stands in for LMI's built-in handler"
    recipe.packages.replaced += _ENGINE_PACKAGES
    if not found.is_on("trust_remote_code"):  # Without it, none of the model's code runs.
        recipe.files.read_only, recipe.packages.requirements_file = True, None
    recipe.report.problems += unread_settings(config)
    if mode == "pipeline":
        recipe.report.task = recipe.parsed["task"] = checks.pipeline_task(found, config)
        recipe.report.warnings += [
            f"{found.name(name)} has no effect. LMI's pipelines did not read it either."
            for name in options.unknown(found)
        ]
        recipe.packages.needed += ["torch", "transformers"]
        recipe.packages.preload = ["transformers:pipeline"]
        recipe.variables = {} if "USE_TF" in archive.env else {"USE_TORCH": "1"}
    else:
        checks.of_generation(found)
        language_models.refuse_unservable(folder, archive.env, "Load it in a model.py.")
        options.usual_sampling(found, {})
        options.chat_template(found)
        options.engine_settings(found, archive.env, gpus).add_to(recipe, archive.env)
        recipe.report.task = "text-generation"
        recipe.report.warnings += language_models.device_warnings(archive, "LMI")
    if found.release is None:
        recipe.report.warnings.append(
            "No `image` names a release of LMI that rehost knows. The model is taken to be for "
            "0.29 or later, and a request on whose answer those differ is refused. Set `image` "
            f"to the endpoint's, such as {EXAMPLE}."
        )


def _weights(recipe: Recipe, archive: Archive, found: Properties) -> Path:
    """Download the weights, pin every replica to that version, and return their folder."""
    if not found.model_id:
        return found.folder
    if not Address(found.model_id).is_local and not Address(found.model_id).is_s3:
        raise LoadError(
            f"{found.name('model_id')} must be a Hub name, a path or an S3 prefix. DJL's model zoo "
            "is for its Java engines."
        )
    fetching = properties.for_fetching(archive, found)
    if not (folder := hub.local(fetching, found.model_id)).is_dir():
        raise LoadError(f"{found.name('model_id')} names no folder of the archive. Correct it.")
    recipe.settings |= hub.pinned(fetching, found.model_id)
    return folder


def _refuse_another_revision(found: Properties, archive: Archive) -> None:
    """Refuse options that name another model or revision than a Hub `source` does.

    The source is downloaded before the options are read, so they cannot change it.
    """
    env, source = archive.env, Address(archive.options.source)
    if not archive.from_hub:
        return
    fetched = source.revision or env.get("HF_MODEL_REVISION") or env.get("HF_REVISION") or "main"
    if (found.option("revision") or fetched) != fetched:
        raise ConfigError(
            f"Give {found.name('revision')} in `source`, as hf://owner/name@REVISION."
        )
    if env.get("OPTION_MODEL_ID", source.repository) != source.repository:
        raise ConfigError("OPTION_MODEL_ID and `source` name two models. Remove the variable.")


CONTRACT = LmiContract()
