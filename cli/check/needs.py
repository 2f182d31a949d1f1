"""Which Python and packages a model will run on, as far as can be told without installing."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...handlers.planning import packages, wanted
from ...handlers.planning.libraries import images
from ...handlers.planning.libraries.package_names import package_for
from ...handlers.planning.planner import Fetched
from ...handlers.planning.wanted import library_of
from ...handlers.worker import usercode
from ...sources import Outage
from ...sources.environments import environment, installed, pythons, requirements
from ...sources.environments.building import Wanted
from ...sources.environments.installer import Installer
from ...sources.environments.pythons import Python
from .finding import Finding
from .scanning import Needs

_WILL_INSTALL = "Loading will install"
# Models are checked side by side, and those with equal needs should wait for one dry run.
_FORECASTING = defaultdict[Wanted, Any](threading.Lock)


@dataclass(frozen=True)
class Forecast:
    python: Python  # the model's Python, or the base of its future environment
    coming: set[str] = field(default_factory=set)  # the packages that are yet to be installed
    is_whole: bool = True  # False if `coming` may be incomplete


def judge_packages(finding: Finding, model: Fetched) -> Forecast:
    """Predict the model's packages. Raises `SourceError` if the installer cannot resolve them."""
    asked, chosen = wanted.of(model), model.plan.libraries
    if found := environment.existing(asked):
        settle(finding, {"python": found.python.version, **packages.describe(model, found)})
        _judge_contracts_packages(finding, model, found.python)
        return Forecast(found.python)
    with packages.explaining(model, asked), _FORECASTING[asked]:
        forecast = _forecast(asked, tuple(model.archive.env.items()))
    versions = {**chosen.written_for, **chosen.releases} if model.args.libraries != "server" else {}
    shown = packages.SHOWN & set(map(library_of, forecast.coming))
    finding.facts |= {
        "python": model.args.python or chosen.python or forecast.python.version,
        "unmet_pins": (unmet := environment.unmet(asked, forecast.python)),
        "libraries": {name: version for name, version in versions.items() if name in shown},
        "libraries_reason": packages.reason(model, asked),
    }
    what = "its image's packages" if chosen.python else ", ".join(unmet) or "its packages"
    doubt = "" if forecast.is_whole else " Only --load can tell whether they can be had."
    finding.warnings.append(f"{_WILL_INSTALL} {what} for this model.{doubt}")
    return forecast


def judge_imports(finding: Finding, model: Fetched, scanned: Needs, forecast: Forecast) -> None:
    coming = set(map(library_of, forecast.coming))
    for module, certain in sorted(scanned.missing.items()):
        package = package_for(module).lower()
        if package in coming or not forecast.is_whole:
            continue
        finding.facts["missing_packages"].append(package)
        fix = usercode.missing_advice(module, forecast.python.is_servers)
        if certain and not _may_provide(coming, package, model):
            finding.problems.append(f"The code imports {module}, which is not installed. {fix}")
        else:
            finding.warnings.append(f"The code may import {module}, which is not installed. {fix}")
    if "transformers" in coming or not forecast.is_whole:
        return
    for name, certain in sorted(scanned.removed.items()):
        (finding.problems if certain else finding.warnings).append(
            f"The code uses {name}, which the server's transformers does not have. Set `image` to "
            "the endpoint's, without `libraries: server`."
        )


def settle(finding: Finding, description: dict[str, Any]) -> None:
    """Replace the predicted Python and packages with those of an installed environment."""
    finding.facts |= {
        "python": description["python"],
        "unmet_pins": [],
        "libraries": description["libraries"],
        "libraries_reason": description["librariesReason"],
    }
    kept = [each for each in finding.warnings if not each.startswith(_WILL_INSTALL)]
    finding.warnings = list(dict.fromkeys([*kept, *description.get("warnings", [])]))


@lru_cache
def _forecast(asked: Wanted, env: tuple[tuple[str, str], ...]) -> Forecast:
    # Reading a project's own requirements would run its setup.py.
    projects = tuple(map(str, filter(Path.is_dir, requirements.local_paths(asked.requirements))))
    lines = tuple(line for line in asked.requirements if not any(p in line for p in projects))
    try:
        found = environment.dry_run(replace(asked, requirements=lines), Installer(dict(env)))
    except Outage:
        python = next(filter(None, map(pythons.find, asked.pythons)), None) or pythons.servers()
        return Forecast(python, requirements.named(environment.unmet(asked, python)), False)
    return Forecast(*found, is_whole=not projects)


def _may_provide(coming: set[str], package: str, model: Fetched) -> bool:
    """Return whether a package still to be installed may provide this module under another name."""
    if package in {
        *images.packages_of_any(),
        *map(library_of, installed.Installed(pythons.servers())),
    }:
        return False
    is_alike = any(package in name for name in coming)
    return is_alike or bool(coming and wanted.of(model).requirements)


def _judge_contracts_packages(finding: Finding, model: Fetched, python: Python) -> None:
    present = set(map(library_of, installed.Installed(python)))
    for name in sorted(requirements.named(model.plan.recipe.packages.needed) - present):
        finding.problems.append(
            f"The model needs {name}, which the server lacks. Remove `libraries: server`, or "
            "install it beside rehost."
        )
