"""The base of every settings class: strict keys, and errors that a person can act on."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from .errors import ConfigError, suggest


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in known:
                    raise ValueError(f"unknown key {key!r}. {suggest(str(key), known)}")
        return data

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            # Do not chain the error, since it would print the values of `env`.
            raise ConfigError("; ".join(map(_explain, error.errors()))) from None

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which `defaults` fill the keys that the user left unset."""
        chosen = self.model_dump(exclude_unset=True)
        merged = {**defaults, **chosen}
        for key in defaults.keys() & {"env", "batch"}:
            merged[key] = {**defaults[key], **chosen.get(key, {})}
        return self.parse(merged)


def _explain(problem: Mapping[str, Any]) -> str:
    # Parts in angle brackets are the tags of unions, not keys.
    path = [str(part) for part in problem["loc"] if not str(part).startswith(("<", "[key]"))]
    key = ".".join(["args", *path])
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "string_type" and not isinstance(problem["input"], Mapping | list):
        return f"{key}: write it in quotes, since YAML reads NO as false, 010 as 8 and 1.10 as 1.1"
    message = f"{key}: {problem['msg'].removeprefix('Value error, ')}"
    if problem["type"] == "value_error" or path[:1] == ["env"]:
        return message
    return f"{message}, not {problem['input']!r}"
