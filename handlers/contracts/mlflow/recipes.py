"""Chooses an MLflow model's Python and packages from the environment that it recorded."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ....configs import ConfigError, LoadError
from ....sources.environments import installed, pythons, requirements
from ...planning.archive import Archive
from ...planning.libraries.images import numbers
from ...planning.plan import Recipe
from ..container.entry import MODEL_DIR
from . import variables

_FULL, _SKINNY = "mlflow", "mlflow-skinny"
_BUILD_TOOLS = {"python", "pip", "setuptools", "wheel"}
_EXACT_PYTHON = re.compile(r"([\w-]+::)?python\s*=*\s*\d+\.\d")
# An image tag outside this range is the user's own version number, not an MLflow release.
_OLDEST_TAG, _NEWEST_TAG = (1, 10), (4,)
# Earlier releases pass a JSON body to pandas as a string, and pandas opens it if it is a path or
# URL.
_OLDEST_SERVED = (1, 20, 2)
# Packages that mlflow-skinny leaves out, as {package: {MLflow release: limit before that release}}.
# The limits are needed because old MLflow releases allow later versions that break them.
_COMPANIONS = {
    "flask": {(2, 8): "<3", (2, 21): "<4"},
    "numpy": {(2, 16): "<2"},
    "pandas": {(2, 2): "<2", (3, 11): "<3", (99,): ""},
    "protobuf": {(1, 27): "<3.21"},
    "scipy": {(99,): ""},
    "setuptools": {(99,): "<81"},  # Later versions drop pkg_resources, which models also import.
}


class _Loader(yaml.SafeLoader):
    """Keeps numbers as text, so that Python 3.10 does not become 3.1."""


for _kind in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_yaml_str)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        found = yaml.load(path.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise LoadError(f"MLflow's file {path.name} cannot be read: {error}") from None
    if not isinstance(found, dict):
        raise LoadError(f"MLflow's file {path.name} is empty or damaged. Save the model again.")
    return found


def set_environment(recipe: Recipe, archive: Archive, model: dict[str, Any]) -> str:
    """Fills in the recipe's Python and packages. Returns the release of MLflow."""
    flavor, chosen = model["flavors"]["python_function"], archive.options.requirements
    given = [chosen] if isinstance(chosen, str) else list(chosen)
    python, recipe.packages.recorded, conda_packages = _recorded(archive.root, flavor)
    fixed_paths = {MODEL_DIR: archive.root}
    recorded = list(requirements.expand(recipe.packages.recorded, archive.root, fixed_paths))
    own = [line for line in given if line not in ("auto", "skip")]
    lines = [*recorded, *own] if "auto" in given else own
    named = _names(lines)
    if "auto" in given and (lacking := [e for e in conda_packages if _conda_name(e) not in named]):
        raise LoadError(
            f"The model needs {', '.join(lacking)} from conda, and rehost installs only what pip "
            "can. Name the same packages in `requirements: [auto, NAME==VERSION]`, or list all "
            "that the model needs there, without `auto`."
        )
    release = _pin(own) or _release(archive, recorded, model.get("mlflow_version"))
    if numbers(release) < _OLDEST_SERVED:
        raise LoadError(
            f"The server of MLflow {release} may open a file or a URL that a caller names. Set "
            "`requirements: [auto, mlflow==1.20.2]`, and compare its answers with `rehost replay`."
        )
    # An image had the full mlflow package, with all its dependencies.
    needs_full = _SKINNY not in named or (archive.options.image and _SKINNY not in _names(own))
    builds = sorted(named & {_FULL, _SKINNY} | ({_FULL} if needs_full else set()))
    pins, asked = requirements.pins(lines), list(installed.parsed(requirements.packages(lines)))
    for build in (each for each in builds if pins.get(each) != release):
        extras = sorted({e for each in asked if each.name.lower() == build for e in each.extras})
        name = f"{build}[{','.join(extras)}]" if extras else build
        recipe.packages.overrides.append(f"{name}=={release}")
    for name, limits in _COMPANIONS.items():
        limit = next((limits[end] for end in limits if numbers(release) < end), None)
        if limit is not None and name not in named:
            recipe.packages.needed.append(name + limit)
    _set_python(recipe, archive, flavor, python or flavor.get("python_version") or "")
    return release


def _recorded(root: Path, flavor: dict[str, Any]) -> tuple[str, list[str], list[str]]:
    """Return the model's recorded Python version, pip requirements and conda packages."""
    files = flavor.get("env") or {}
    files = files if isinstance(files, dict) else {"conda": files}
    conda, for_pip = (
        read_yaml(path) if (path := root / files.get(key, usual)).is_file() else {}
        for key, usual in (("conda", "conda.yaml"), ("virtualenv", "python_env.yaml"))
    )
    entries = conda.get("dependencies") or []
    specs = [each for each in entries if isinstance(each, str)]
    others = [each for each in specs if _conda_name(each) not in _BUILD_TOOLS]
    if for_pip:
        tools = for_pip.get("build_dependencies") or []
        lines = [line for line in tools if not _names([line]) & _BUILD_TOOLS]
        return for_pip.get("python", ""), [*lines, *(for_pip.get("dependencies") or [])], others
    python = next((each for each in specs if _EXACT_PYTHON.match(each)), "")
    if (root / "requirements.txt").is_file():
        return python, ["-r requirements.txt"], others
    if files and not conda:
        raise LoadError(
            f"MLmodel records its packages in {' and '.join(files.values())}, which the folder "
            "lacks. Copy the model's whole folder."
        )
    lists = [each.get("pip") or [] for each in entries if isinstance(each, dict)]
    return python, [line for each in lists for line in each], others


def _release(archive: Archive, recorded: Sequence[str], saved_by: str | None) -> str:
    """Return the MLflow release to use: the image's, which replaced the model's, or the model's."""
    asked = installed.parsed(requirements.packages(recorded))
    ranges = [each.specifier for each in asked if installed.name_of(each) in (_FULL, _SKINNY)]
    fits = saved_by and all(each.contains(saved_by, prereleases=True) for each in ranges)
    own = _pin(recorded) or (saved_by if fits else None)
    name = (archive.options.image or "").strip().partition("@")[0].rpartition("/")[2]
    repository, _, tag = name.partition(":")
    if re.fullmatch(r"\d+\.\d+\.\d+(rc\d+)?", tag) and _OLDEST_TAG <= numbers(tag) < _NEWEST_TAG:
        if "mlflow" in repository:
            return tag
        # MLflow tags the image that it builds for SageMaker with its release, whatever the image is
        # named.
        if variables.are_of_client(archive.env) and numbers(tag)[:2] != numbers(own or "")[:2]:
            raise ConfigError(
                f"args.image: the tag of {name} may be the release of MLflow that served the "
                f"model. If so, name the image mlflow-pyfunc:{tag}. If not, remove the tag."
            )
    if not own:
        raise LoadError(
            "The model does not record one release of MLflow, and their answers differ. Name the "
            "endpoint's, as `image: mlflow-pyfunc:RELEASE` or `requirements: [auto, "
            "mlflow==RELEASE]`."
        )
    return own


def _set_python(recipe: Recipe, archive: Archive, flavor: dict[str, Any], recorded: str) -> None:
    saved_on, chosen = numbers(recorded)[:2], archive.options.python
    if len(saved_on) < 2 or "/" in (chosen or ""):
        return
    runs_on = numbers(chosen)[:2] if chosen else max(saved_on, pythons.OLDEST)
    saved, running = (".".join(map(str, each)) for each in (saved_on, runs_on))
    recipe.settings["python"] = running
    if saved == running:
        return
    # A pickle contains "CodeType" if cloudpickle stored a function by value, as bytecode.
    if "python_model" in flavor or any(
        b"CodeType" in path.read_bytes() for path in archive.root.glob("*.pkl")
    ):
        advice = "Remove `python`" if saved_on >= pythons.OLDEST else "Save it on 3.8 or later"
        raise LoadError(
            f"The model's pickle may hold bytecode of Python {saved}, which Python {running} "
            f"cannot run. {advice}."
        )
    recipe.report.warnings.append(f"The model was saved on Python {saved}, and runs on {running}.")


def _pin(lines: Sequence[str]) -> str | None:
    pins = requirements.pins(requirements.unconditional(lines))
    return next((pins[b] for b in (_FULL, _SKINNY) if "*" not in pins.get(b, "*")), None)


def _names(lines: Sequence[str]) -> set[str]:
    """Return the package names in `lines`, including those of wheels given by path."""
    return {*requirements.named(lines), *requirements.pins(lines)}


def _conda_name(spec: str) -> str:
    return re.split(r"[=<>!~ \[]", spec.rpartition("::")[2])[0].lower().replace("_", "-")
