"""Finds a model by the name and version that TorchServe knew it by."""

from collections.abc import Mapping

from ....handlers.errors import Conflict, ModelNotFound
from ...cluster.state import State
from ..visible import VisibleModels

DEFAULT_VERSION = "1.0"


class VersionNotFound(ModelNotFound):
    kind = "ModelVersionNotFoundException"


def version_of(state: State) -> str:
    return "".join(state.info.registered_as[1:]) or DEFAULT_VERSION


def name_of(state: State) -> str:
    """Return the model's TorchServe name. A non-default version is deployed as NAME.VERSION."""
    return state.name.removesuffix(f".{version_of(state)}")


def versions(name: str, states: Mapping[str, State]) -> list[State]:
    """Return the models with this name, and other versions whose manifests have this name."""
    named = [each for each in states.values() if name in (each.name, name_of(each))]
    by_manifest = [
        each
        for each in states.values()
        if list(each.info.registered_as[:1]) == [name] and each not in named
    ]
    taken = set(map(version_of, named))
    return named + [each for each in by_manifest if version_of(each) not in taken]


async def find(models: VisibleModels, name: str, version: str | None) -> State:
    if not version and (state := models.states.get(name)):
        return state
    found = _matching(name, version, models.states)
    if len(found) != 1:
        found = _matching(name, version, await models.fresh())
    if len(found) > 1:
        raise Conflict(
            f"{name} fits several models: {', '.join(each.name for each in found)}. Give a "
            f"version, or in the config give the default one the name {name}."
        )
    if found:
        return found[0]
    if version and versions(name, models.states):
        raise VersionNotFound(f"Model version: {version[:200]} does not exist for model: {name}")
    raise ModelNotFound(f"Model not found: {name[:200]}")


def _matching(name: str, version: str | None, states: Mapping[str, State]) -> list[State]:
    if not version and name in states:
        return [states[name]]
    return [each for each in versions(name, states) if version in (None, version_of(each))]
