"""An endpoint that has two routes, since one of its revisions is a canary."""

from typing import Self

from pydantic import Field

from ...configs.endpoint import Endpoint


class Split(Endpoint):
    """Its settings are the serving revision's, and its members are those of both routes."""

    serving: Endpoint = Field(exclude=True)
    canary: Endpoint = Field(exclude=True)  # Only its routing is used until it is promoted.
    percent: float = Field(exclude=True)
    trial: str | None = Field(exclude=True)  # the tag under which the ingresses count its answers

    @classmethod
    def of(
        cls, serving: Endpoint, canary: Endpoint, percent: float = 0, trial: str | None = None
    ) -> Self:
        own = {"serving": serving, "canary": canary, "percent": percent, "trial": trial}
        return cls.model_construct(serving.model_fields_set, **dict(serving), **own)

    @property
    def answering(self) -> list[str]:
        return [*self.serving.answering, *self.canary.answering]

    @property
    def references(self) -> list[str]:
        return [*self.serving.references, *self.canary.references]


def routes_of(endpoint: Endpoint) -> list[Endpoint]:
    """Return the endpoint's serving route, followed by its canary's if it has one."""
    return [endpoint.serving, endpoint.canary] if isinstance(endpoint, Split) else [endpoint]
