"""A view of the models that hides those outside the caller's key."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from ...configs.errors import suggest
from ...handlers.errors import BadRequest, ModelNotFound
from ..cluster.state import State
from ..requests.rights import Rights
from .models import Models


class VisibleModels:
    def __init__(self, models: Models, rights: Rights) -> None:
        self._models, self.rights = models, rights

    @property
    def states(self) -> Mapping[str, State]:
        states = self._models.states
        return states if self.rights.has_all_names else _Covered(states, self.rights)

    async def fresh(self, max_age_s: float = 1) -> Mapping[str, State]:
        await self._models.fresh(max_age_s)
        return self.states

    async def named(self, name: str) -> State:
        self.rights.require_name(name)
        with suppress(ModelNotFound):
            return await self._models.named(name)
        raise ModelNotFound(
            f"There is no model named {name[:200]!r}. {suggest(name[:200], self.states)}"
        )

    async def targeted(self, target: str | None) -> State:
        """Find a model by its name or by the end of its source.

        With no target, return the only model.
        """
        matches = self._matching(target)
        if len(matches) != 1 or matches[0].status == "failed":
            await self.fresh()
            matches = self._matching(target)
        if len(matches) == 1:
            return matches[0]
        if target and not matches:
            return await self.named(target)
        if not matches:
            raise BadRequest("No model is loaded.")
        names = ", ".join(state.name for state in matches[:40])
        if target:
            raise BadRequest(f"{target[:200]!r} fits several models: {names}. Use a model's name.")
        raise BadRequest(
            f"Name one of the models ({names}) in the header X-Amzn-SageMaker-Target-Model, or "
            "call /models/NAME/invoke."
        )

    def _matching(self, target: str | None) -> list[State]:
        states = self.states
        if not target:
            return list(states.values())
        if target in states:
            return [states[target]]
        ending = f"/{target.strip('/')}"
        return [s for s in states.values() if f"/{s.info.source.rstrip('/')}".endswith(ending)]


class _Covered(Mapping[str, State]):
    """A lazily filtered mapping, so that a lookup takes constant time with any number of models."""

    def __init__(self, states: Mapping[str, State], rights: Rights) -> None:
        self._states, self._covers = states, rights.covers

    def __getitem__(self, name: str) -> State:
        if not self._covers(name):
            raise KeyError(name)
        return self._states[name]

    def __iter__(self) -> Iterator[str]:
        return filter(self._covers, self._states)

    def __len__(self) -> int:
        return sum(1 for _ in self)
