"""The `args` of the ingress."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, field_validator

from .endpoint import Endpoint, Name, Place, require_sound
from .errors import ConfigError
from .model import ModelArgs, Replicas, anchor
from .settings import Settings


class IngressArgs(Settings):
    replicas: Replicas = 1  # On a cluster the builder makes the default 2.
    max_buffer_mb: PositiveFloat = 300
    state: Place | None = None
    allow_sources: list[Annotated[str, Field(min_length=1)]] = []
    default_args: dict[str, Any] = {}
    endpoints: dict[Name, Endpoint] = {}

    @field_validator("default_args")
    @classmethod
    def _fit_for_a_model(cls, args: dict[str, Any]) -> dict[str, Any]:
        if "source" in args:
            raise ValueError("leave out `source`, which the caller gives")
        try:
            ModelArgs.parse({"source": "?", **args})
        except ConfigError as error:
            raise ValueError(str(error)) from None
        return args

    @field_validator("endpoints")
    @classmethod
    def _sound(cls, endpoints: dict[str, Endpoint]) -> dict[str, Endpoint]:
        require_sound(endpoints)
        return endpoints

    def anchored(self, folder: Path) -> Self:
        """A copy whose local paths are absolute, with relative ones starting at `folder`."""
        defaults = ModelArgs.parse({"source": "?", **self.default_args}).anchored(folder)
        return self.model_copy(
            update={
                "state": self.state and anchor(self.state, folder),
                "allow_sources": [anchor(prefix, folder) for prefix in self.allow_sources],
                "default_args": defaults.model_dump(exclude_unset=True, exclude={"source"}),
                "endpoints": {name: each.anchored(folder) for name, each in self.endpoints.items()},
            }
        )
