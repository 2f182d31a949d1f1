"""The `args` of a model. docs/configuration.md describes each key."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from .errors import ConfigError
from .settings import Settings

_NAMED_IN_MESSAGES = (
    "HF_MODEL_ID", "HF_TASK", "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", "SAGEMAKER_HANDLER",
    "SAGEMAKER_PROGRAM", "SAGEMAKER_SUBMIT_DIRECTORY",
)  # fmt: skip


class FromEnv(Settings):
    """A secret, named here and read from the environment of the node."""

    from_env: str = Field(min_length=1)


class Autoscaling(Settings):
    min: NonNegativeInt = 1
    max: PositiveInt
    initial: PositiveInt | None = None
    target: PositiveFloat = 16
    window_s: PositiveFloat = 15
    upscale_delay_s: NonNegativeFloat = 15
    downscale_delay_s: NonNegativeFloat = 300

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        if self.initial is not None and not self.min <= self.initial <= self.max:
            raise ValueError(f"initial ({self.initial}) is not between min and max")
        return self


class Batch(Settings):
    max_size: PositiveInt | None = None
    max_wait_ms: NonNegativeFloat = 0
    merge: bool = False


class Cortex(Settings):
    release: str | None = None
    mounts: dict[str, str] = {}
    poll_s: PositiveFloat = 10

    @field_validator("release", mode="before")
    @classmethod
    def _written_as_text(cls, release: Any) -> Any:
        # YAML reads a bare 0.20 as 0.2.
        if release is not None and not re.fullmatch(r"'0\.\d+(\.\d+)?'", repr(release)):
            raise ValueError('write it in quotes, such as "0.20"')
        return release


def _as_text(value: Any) -> Any:
    """YAML reads `USE_GPU: 1` as a number and `FLAG: true` as a boolean."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _form(value: Any) -> str:
    """Picks the one branch of a union to validate, so that an error has one explanation."""
    return "<many>" if isinstance(value, Mapping | list | Settings) else "<one>"


EnvValue = Annotated[
    Annotated[str, BeforeValidator(_as_text), Tag("<one>")] | Annotated[FromEnv, Tag("<many>")],
    Discriminator(_form),
]
Replicas = Annotated[
    Annotated[PositiveInt, Tag("<one>")] | Annotated[Autoscaling, Tag("<many>")],
    Discriminator(_form),
]
Requirements = Annotated[
    Annotated[Literal["auto", "skip"], Tag("<one>")] | Annotated[list[str], Tag("<many>")],
    Discriminator(_form),
]


class ModelArgs(Settings):
    source: str = Field(min_length=1)
    contract: str | None = None
    script: str | None = Field(default=None, min_length=1)
    api: str | None = None
    cortex: Cortex = Cortex()
    env: dict[str, EnvValue] = {}
    requirements: Requirements = "auto"
    cpus: PositiveFloat | None = None
    gpus: NonNegativeFloat | None = None
    memory_mb: PositiveFloat | None = None
    replicas: Replicas = 1
    batch: Batch = Batch()
    accelerate: bool = True
    raw_body: bool | None = None
    timeout_s: PositiveFloat = 60
    load_timeout_s: PositiveFloat = 1800
    max_queue: PositiveInt = 1024
    max_body_mb: PositiveFloat = 100
    max_unpacked_gb: PositiveFloat = 100

    @field_validator("env")
    @classmethod
    def _settable(cls, env: dict[str, EnvValue]) -> dict[str, EnvValue]:
        for name, value in env.items():
            if not name or "=" in name or "\0" in f"{name}{value}":
                raise ValueError(f"{name!r} cannot be set as an environment variable")
        return env

    @field_validator("gpus")
    @classmethod
    def _schedulable(cls, gpus: float | None) -> float | None:
        if gpus and gpus > 1 and not gpus.is_integer():
            raise ValueError(f"use a fraction of one GPU or a whole number of them, not {gpus}")
        return gpus

    @model_validator(mode="after")
    def _batch_fits_queue(self) -> Self:
        if (self.batch.max_size or 1) > self.max_queue:
            raise ValueError(
                f"batch.max_size ({self.batch.max_size}) is above max_queue ({self.max_queue}), "
                "so a batch could never fill; raise max_queue"
            )
        return self

    @property
    def gpus_per_replica(self) -> float:
        if self.gpus is not None:
            return self.gpus
        return 1 if self.env.get("USE_GPU") == "1" else 0

    def anchored(self, folder: Path) -> Self:
        """A copy whose local paths are absolute, with relative ones starting at `folder`."""
        update: dict[str, Any] = {"source": anchor(self.source, folder)}
        if self.script:
            update["script"] = anchor(self.script, folder)
        if self.cortex.mounts:
            mounts = {address: anchor(path, folder) for address, path in self.cortex.mounts.items()}
            update["cortex"] = self.cortex.model_copy(update={"mounts": mounts})
        return self.model_copy(update=update)

    def variables(self) -> dict[str, str]:
        """`env` with its secrets read from this process's environment."""
        values = {}
        for name, value in self.env.items():
            if isinstance(value, FromEnv) and value.from_env not in os.environ:
                raise ConfigError(
                    f"args.env.{name} is to be read from the variable {value.from_env}, which is "
                    "not set on this node. Export it before Ray starts."
                )
            values[name] = os.environ[value.from_env] if isinstance(value, FromEnv) else value
        return values

    def secrets(self) -> list[str]:
        names = [value.from_env for value in self.env.values() if isinstance(value, FromEnv)]
        return [os.environ[name] for name in names if os.environ.get(name)]

    def private_values(self) -> list[str]:
        """The plain values of `env`, less the toolkits' settings that messages must name."""
        return [
            value
            for name, value in self.env.items()
            if isinstance(value, str) and name not in _NAMED_IN_MESSAGES
        ]


def anchor(address: str, folder: Path) -> str:
    if "://" in address:
        return address
    return os.path.normpath(folder / os.path.expanduser(address))
