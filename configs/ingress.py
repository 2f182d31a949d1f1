"""The `args` of the ingress."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, field_validator

from .endpoint import Endpoint, Name, Place, require_sound
from .errors import ConfigError
from .keys import API_KEY_VARIABLE, KEY_ROUTE, Key
from .model import STATE_KEY_VARIABLE, ModelArgs, Replicas, anchor
from .settings import Settings


class IngressArgs(Settings):
    replicas: Replicas = 1  # On a cluster the builder makes the default 2.
    max_buffer_mb: PositiveFloat = 300
    state: Place | None = None
    allow_sources: list[Annotated[str, Field(min_length=1)]] = []
    default_args: dict[str, Any] = {}
    endpoints: dict[Name, Endpoint] = {}
    keys: dict[Name, Key] = {}

    @field_validator("keys")
    @classmethod
    def _apart_from_the_servers_own(cls, keys: dict[str, Key]) -> dict[str, Key]:
        for name, key in keys.items():
            for taken in {name, key.from_env} & {API_KEY_VARIABLE, STATE_KEY_VARIABLE}:
                raise ValueError(f"{taken} is the server's own. Choose another name or variable")
        return keys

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
        for name, each in endpoints.items():
            if f"{each.route_prefix}/".startswith(f"{KEY_ROUTE}/"):
                raise ValueError(f"callers send keys in {KEY_ROUTE}. Give {name} another route")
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
