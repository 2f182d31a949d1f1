import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ....configs import ConfigError, LoadError
from ....sources.environments import pythons, requirements
from ...planning.archive import MODEL, Archive
from ...planning.detection.contract import Contract, Conventions
from ...planning.libraries import images
from ...planning.plan import Recipe
from ..container import entry
from ..container.variables import is_multi_model
from . import config as configs
from . import environments, repository, variables
from .config import naming
from .repository import Entry
from .selection import Selection
from .variables import DEFAULT_MODEL

_RUNTIMES = {"onnxruntime": "onnxruntime", "pytorch": "torch"}
_LIST_PACKAGES_ADVICE = (
    "To choose the versions yourself, list all the packages under `requirements`, without `auto`, "
    "and set `python`."
)


class TritonContract(Contract):
    name = "triton"
    order = 660
    conventions = Conventions(public_variables=(DEFAULT_MODEL, variables.INFERENCE_TYPE))

    def detect(self, archive: Archive) -> str | None:
        found = [folder / repository.CONFIG for folder in repository.folders(archive).values()]
        return _detection_reason(archive, filter(Path.is_file, found))

    def fallback(self, archive: Archive) -> str | None:
        found = map(repository.sign, repository.folders(archive).values())
        return _detection_reason(archive, filter(None, found))

    def recipe(self, archive: Archive) -> Recipe:
        if archive.script:
            raise LoadError("A Triton model's code is the model.py in its folder. Remove `script`.")
        models = Selection(archive)
        recipe = Recipe("triton.handler", {models.place: f"{MODEL}/."})
        loaded = models.at_start()
        _choose_libraries(recipe, archive, loaded)
        on_demand = models.on_demand(loaded, lambda each: _is_compatible(each, loaded, archive))
        recipe.report.warnings += [f"{k} is not served. {v}" for k, v in models.refused.items()]
        _choose_device(recipe, archive, loaded)
        served = {**loaded, **on_demand}
        recipe.packages.needed = sorted(_runtimes(served.values()))
        recipe.packages.preload = sorted(_runtimes(loaded.values()) & {"torch"})
        if not is_multi_model(archive.env):
            recipe.settings |= _batch_settings(archive, [each.config for each in loaded.values()])
        if not models.default:
            recipe.report.warnings.append(f"Only the /v2 routes answer. {models.choose_one}")
        recipe.inference_names = sorted(served)
        recipe.parsed = {
            "settings": asdict(models.settings) | {"default_model": models.default},
            "at_start": list(loaded),
            "refused": models.refused,
            "models": {name: _for_workers(archive, each) for name, each in served.items()},
        }
        return recipe


def _detection_reason(archive: Archive, markers: Iterable[Path]) -> str | None:
    """Return the reason for detecting Triton, or None if a SageMaker script serves the archive."""
    if (marker := next(iter(markers), None)) and not archive.from_hub and not entry.peek(archive):
        return f"the archive has Triton's {os.path.relpath(marker, archive.root)}"
    return None


def _for_workers(archive: Archive, model: Entry) -> dict[str, Any]:
    return {
        "config": model.config,
        "folder": archive.portable(model.folder),
        "files": {str(version): archive.portable(file) for version, file in model.files.items()},
    }


def _runtimes(models: Iterable[Entry]) -> set[str]:
    return {_RUNTIMES[each.backend] for each in models if each.backend in _RUNTIMES}


def _scripts(models: Mapping[str, Entry]) -> dict[str, Entry]:
    return {name: each for name, each in models.items() if each.backend == "python"}


def _conda_pack_path(model: Entry) -> str:
    return model.config["parameters"].get(environments.PARAMETER, {}).get("string_value", "")


def _lists_packages(archive: Archive) -> bool:
    given = archive.options.requirements
    return "auto" not in ([given] if isinstance(given, str) else given)


def _environment(model: Entry, archive: Archive) -> environments.Environment | None:
    if not (named := _conda_pack_path(model)):
        return None
    own = f"{entry.MODEL_DIR}/{model.config['name']}/"
    path = named.replace(own, "$$TRITON_MODEL_DIRECTORY/").replace(
        f"{entry.MODEL_DIR}/", "$$TRITON_MODEL_DIRECTORY/../"
    )
    path = Path(os.path.normpath(path.replace("$$TRITON_MODEL_DIRECTORY", str(model.folder))))
    if not (path.is_relative_to(archive.root) and path.exists()):
        raise LoadError(
            f"{environments.PARAMETER}, {named}, is not in the archive. {_LIST_PACKAGES_ADVICE}"
        )
    return environments.read(path)


def _is_compatible(model: Entry, loaded: Mapping[str, Entry], archive: Archive) -> bool:
    scripts = _scripts(loaded).values()
    uses_server_libraries = not any(
        archive.options.image or _conda_pack_path(each) for each in scripts
    )
    if model.backend != "python":
        return uses_server_libraries or _runtimes([model]) <= _runtimes(loaded.values())
    if not scripts:
        return not (archive.options.image or _conda_pack_path(model))
    if _lists_packages(archive):
        return True
    return _environment(model, archive) in [_environment(each, archive) for each in scripts]


def _choose_libraries(recipe: Recipe, archive: Archive, loaded: Mapping[str, Entry]) -> None:
    """All of a worker's models share its Python, so the scripts must agree on one environment."""
    if not (scripts := _scripts(loaded)):
        recipe.packages.why_servers = "Triton's graph backends are not Python programs"
        return
    files = [file for each in scripts.values() for file in reversed(each.files.values())]
    recipe.script, *recipe.other_scripts = filter(None, map(archive.portable, files))
    recipe.report.hooks = [repository.SCRIPT_CLASS]
    if not any(map(_conda_pack_path, scripts.values())):
        return
    recipe.packages.why_servers = f"{environments.PARAMETER} takes the place of an image's packages"
    if _lists_packages(archive) and archive.options.python:
        return
    found = {}
    for name, each in scripts.items():
        with naming(name):
            found[name] = _environment(each, archive)
    packs = [each for each in found.values() if each]
    versions = {name: version for each in packs for name, version in each.versions}
    listed = requirements.named(archive.options.requirements)
    disputed = {n for each in packs for n, version in each.versions if version != versions[n]}
    pythons_wanted = {each.python for each in packs}
    if None in found.values() and archive.image_version:
        image = images.read(str(archive.options.image), contract_is_named=True)
        pythons_wanted.add(image.python or packs[0].python)
        if not f"{versions.get('numpy')}.".startswith(image.libraries.get("numpy", "").rstrip("*")):
            disputed.add("numpy")
    if len(pythons_wanted) > 1 and not archive.options.python:
        raise LoadError(
            f"The models {', '.join(found)} share a process here, and had the Pythons "
            f"{' and '.join(sorted(pythons_wanted))}. Choose one with `python`."
        )
    if disputed - listed and not _lists_packages(archive):
        raise LoadError(
            f"The models {', '.join(found)} share a process here, and had different versions of "
            f"{', '.join(sorted(disputed - listed))}. Choose each with `requirements: [auto, "
            "NAME==VERSION]`."
        )
    if images.numbers(packs[0].python) < pythons.OLDEST and not archive.options.python:
        raise LoadError(
            f"{environments.PARAMETER} has Python {packs[0].python}, and a worker needs 3.8 or "
            'later. Set `python: "3.8"`.'
        )
    private = sorted({name for each in packs for name in each.not_from_an_index} - listed)
    if private and not _lists_packages(archive):
        raise LoadError(
            f"{environments.PARAMETER} has {', '.join(private)} from a file or an address. Say "
            "where each is now, with `requirements: [auto, NAME @ ADDRESS]`."
        )
    recipe.settings["python"] = packs[0].python
    recipe.packages.recorded = [f"{name}=={version}" for name, version in versions.items()]


def _choose_device(recipe: Recipe, archive: Archive, loaded: Mapping[str, Entry]) -> None:
    kinds = {
        name: {group["kind"] for group in each.config["instance_group"]}
        for name, each in loaded.items()
    }
    if archive.options.every_key["gpus"]:
        if not _scripts(loaded) and all(each <= {"KIND_CPU"} for each in kinds.values()):
            raise ConfigError("Each model has KIND_CPU, so a GPU would lie idle. Set `gpus: 0`.")
    elif on_gpu := [name for name, each in kinds.items() if "KIND_GPU" in each]:
        recipe.report.warnings.append(
            f"{', '.join(on_gpu)} will run on the CPU in spite of KIND_GPU. For a GPU, set "
            "`gpus: 1`."
        )


def _batch_settings(archive: Archive, loaded: Iterable[configs.Config]) -> dict[str, Any]:
    joining = list(filter(configs.joins_requests, loaded))
    delay = max((c["dynamic_batching"]["max_queue_delay_microseconds"] for c in joining), default=0)
    if not delay:
        return {}
    # Cap the batch size, so that a batch that Triton would consider full does not wait for more.
    size = min(max(c["max_batch_size"] for c in joining), archive.options.every_key["max_queue"])
    return {"batch": {"max_wait_ms": delay / 1000, "max_size": size}}


CONTRACT = TritonContract()
