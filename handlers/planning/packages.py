"""Gets a planned model its Python and packages on this node, or says why it cannot have them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...sources import Outage, SourceError
from ...sources.environments import environment, installed, pythons, requirements
from ...sources.environments.building import Wanted
from ...sources.environments.environment import Environment
from ...sources.environments.installed import Installed, name_of
from ...sources.environments.installer import Installer
from . import wanted
from .planner import Fetched

SHOWN = {
    "mxnet", "numpy", "pandas", "scikit-learn", "scipy", "tensorflow", "torch", "transformers",
    "xgboost",
}  # fmt: skip


def prepare(model: Fetched) -> Environment:
    """Install the model's packages, blocking until done. Raises `SourceError` with advice."""
    asked = wanted.of(model)
    with explaining(model, asked):
        return environment.obtain(asked, Installer(model.archive.env))


def describe(model: Fetched, found: Environment) -> dict[str, Any]:
    packages, asked = Installed(found.python), wanted.of(model)
    listed = requirements.packages(asked.requirements)
    used = packages.closure(installed.parsed([*asked.packages, *asked.preinstalled, *listed]))
    names = {name_of(each) for each in used if wanted.library_of(name_of(each)) in SHOWN}
    names = (names | requirements.named(listed)) & packages.keys() - set(asked.left_out)
    return {
        "libraries": {wanted.library_of(name): packages[name].version for name in sorted(names)},
        "librariesReason": reason(model, asked),
    }


def reason(model: Fetched, asked: Wanted) -> str:
    first = "; the model's requirements come first" if asked.requirements else ""
    return model.plan.libraries.reason + first


@contextmanager
def explaining(model: Fetched, asked: Wanted) -> Iterator[None]:
    """Add to the installer's error which packages are missing, and what the user can do."""
    try:
        yield
    except SourceError as error:
        chosen, is_outage = model.plan.libraries, isinstance(error, Outage)
        ways = ["fill the cache with `rehost check --load` where it is in reach"] * is_outage
        if "sklearn" in requirements.packages(asked.requirements):
            ways.append("list the packages under `requirements`, with scikit-learn for sklearn")
        elif asked.requirements:
            ways.append(
                "replace one pin with `requirements: [auto, NAME==VERSION]`, or all of them with "
                "a list or `requirements: skip`"
            )
        if chosen.python or chosen.releases:
            ways.append("set `libraries: server` to use the server's, whose answers may differ")
        lacking = environment.unmet(asked, pythons.find(model.args.python) or pythons.servers())
        subject = ", ".join(lacking) if lacking and not chosen.python else "The model's packages"
        cause = ", as the package index is out of reach" if is_outage else ""
        why = f" They are needed as {chosen.reason}." if chosen.python or chosen.releases else ""
        advice = f" To go on, {'; or '.join(ways)}." if ways else ""
        raise type(error)(f"{subject} cannot be installed{cause}. {error}{why}{advice}") from None
