"""Finds the model or endpoint behind any name that a caller may use."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ...configs import Address
from ...configs.endpoint import Endpoint
from ..cluster.state import State
from ..telemetry.history import Key
from .models import Models, Router
from .torchserve import versions


class Names:
    def __init__(self, router: Router, models: Models) -> None:
        self._router, self._models = router, models
        self._known: tuple[object, object] = None, None
        self._aliases: dict[str, list[Key]] = {}

    def exact(self, name: str) -> list[Key]:
        """Return the endpoint and then the model of this name. Aliases do not count."""
        kinds = {"endpoint": self._router.endpoints, "model": self._models.states}
        return [(kind, name) for kind, names in kinds.items() if name in names]

    def find(self, called: str) -> list[Key]:
        """Return the endpoint and then the model of this name, or else those with this alias."""
        if own := self.exact(called):
            return own
        states, endpoints = self._models.states, self._router.endpoints
        if self._known[0] is not states or self._known[1] is not endpoints:
            found: defaultdict[str, dict[Key, None]] = defaultdict(dict)
            for alias, key in _aliases(states, endpoints):
                found[alias.strip("/")][key] = None
            self._known = states, endpoints
            self._aliases = {alias: list(keys) for alias, keys in found.items() if alias}
        return self._aliases.get(called.strip("/"), [])


def _aliases(
    states: Mapping[str, State], endpoints: Mapping[str, Endpoint]
) -> Iterator[tuple[str, Key]]:
    for name, endpoint in endpoints.items():
        yield endpoint.route_prefix or "", ("endpoint", name)
        for component, member in endpoint.targets.items():
            is_endpoint = member != name and member in endpoints
            yield component, ("endpoint" if is_endpoint else "model", member)
    for name, state in states.items():
        info, source = state.info, Address(state.info.source)
        for alias in (
            state.route_prefix or "",
            versions.name_of(state),
            *info.registered_as[:1],
            *info.inference_names,
            source.repository if source.is_hub else info.source.rstrip("/").rpartition("/")[2],
        ):
            yield alias, ("model", name)
