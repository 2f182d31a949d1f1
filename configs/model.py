"""The `args` of a model. docs/configuration.md describes each key."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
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

from .addresses import Address
from .errors import ConfigError
from .keys import API_KEY_VARIABLE
from .settings import Settings

NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)  # a valid name for an endpoint or a model
STATE_KEY_VARIABLE = "REHOST_STATE_KEY"  # encrypts all models' secrets in a store on S3

_withheld = {STATE_KEY_VARIABLE, API_KEY_VARIABLE}


def withhold(variables: Iterable[str]) -> None:
    """Hide these environment variables from model code that this process starts from now on."""
    _withheld.update(variables)


def is_withheld(variable: str) -> bool:
    return variable in _withheld


def inherited_variables() -> dict[str, str]:
    """The variables of this process that a model's code and its requirements may see."""
    return {name: value for name, value in os.environ.items() if not is_withheld(name)}


class FromEnv(Settings):
    """A secret, named here and read from the environment of the node."""

    from_env: str = Field(min_length=1)

    def read(self, name: str) -> str:
        if is_withheld(self.from_env):
            raise ConfigError(
                f"args.env.{name} cannot be read from {self.from_env}, which holds one of the "
                "server's keys. Name another variable."
            )
        if self.from_env not in os.environ:
            raise ConfigError(
                f"args.env.{name} is to be read from the variable {self.from_env}, which is "
                "not set on this node. Export it before Ray starts."
            )
        return os.environ[self.from_env]


class FromFile(Settings):
    """A secret, named here and read from a JSON object in a file of the node."""

    from_file: str = Field(min_length=1)
    key: str

    def read(self, name: str) -> str:
        start = f"args.env.{name} is to be read from {self.from_file}"
        try:
            value = json.loads(Path(self.from_file).read_bytes())[self.key]
        except OSError as error:
            raise ConfigError(
                f"{start}: {error.strerror}. Copy that file to each node, for Ray's user."
            ) from None
        except (ValueError, LookupError, TypeError):
            value = None
        if not isinstance(value, str) or "\0" in value:
            raise ConfigError(f'{start}, which must be JSON such as {{"{self.key}": "text"}}.')
        return value


class Hidden(Settings):
    """A secret that rehost holds in memory. It becomes a `FromFile` before it is in a config."""

    hidden: str = Field(repr=False)

    def read(self, name: str) -> str:
        return self.hidden


class Autoscaling(Settings):
    min: NonNegativeInt = 1
    max: PositiveInt
    initial: PositiveInt | None = None
    target: PositiveFloat = 16
    metric: Literal["concurrent", "per_minute"] = "concurrent"  # what `target` counts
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
    retry: bool | None = None


class MultiModel(Settings):
    max_loaded: PositiveInt | None = None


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


def _union_tag(value: Any) -> str:
    """Pick the one branch of a union to validate, so that a bad value gives a single error."""
    return "<many>" if isinstance(value, Mapping | list | Settings) else "<one>"


def _env_value_tag(value: Any) -> str:
    if _union_tag(value) == "<one>":
        return "<one>"
    keys = vars(value) if isinstance(value, Settings) else value
    return next((f"<{key}>" for key in ("from_file", "hidden") if key in keys), "<from_env>")


EnvValue = Annotated[
    Annotated[str, Tag("<one>")]
    | Annotated[FromEnv, Tag("<from_env>")]
    | Annotated[FromFile, Tag("<from_file>")]
    | Annotated[Hidden, Tag("<hidden>")],
    Discriminator(_env_value_tag),
]
Replicas = Annotated[
    Annotated[PositiveInt, Tag("<one>")] | Annotated[Autoscaling, Tag("<many>")],
    Discriminator(_union_tag),
]
Requirements = Annotated[
    Annotated[Literal["auto", "skip"], Tag("<one>")] | Annotated[list[str], Tag("<many>")],
    Discriminator(_union_tag),
]


class ModelArgs(Settings):
    source: str = Field(min_length=1)
    contract: str | None = None
    script: str | None = Field(default=None, min_length=1)
    image: str | None = Field(default=None, min_length=1)
    libraries: Literal["auto", "image", "server"] = "auto"
    app: str | None = None
    command: list[str] | None = None
    multi_model: MultiModel | None = None
    api: str | None = None
    cortex: Cortex = Cortex()
    env: dict[str, EnvValue] = {}
    requirements: Requirements = "auto"
    cpus: PositiveFloat | None = None
    gpus: NonNegativeFloat | None = None
    memory_mb: PositiveFloat | None = None
    replicas: Replicas = 1
    workers: PositiveInt | Literal["auto"] = 1
    python: str | None = None
    batch: Batch = Batch()
    accelerate: bool = True
    precision: Literal["float32", "bfloat16", "float16", "checkpoint"] = "float32"
    raw_body: bool | None = None
    envelope: Literal["body", "json", "kserve", "kservev2"] | None = None
    allow_inputs: list[str] = []
    timeout_s: PositiveFloat = 60
    load_timeout_s: PositiveFloat = 1800
    max_queue: PositiveInt = 1024
    max_body_mb: PositiveFloat = 100
    max_buffer_mb: PositiveFloat = 300
    max_unpacked_gb: PositiveFloat = 100
    log_requests: bool = False

    @field_validator("env", mode="before")
    @classmethod
    def _use_gpu_needs_no_quotes(cls, env: Any) -> Any:
        flag = env.get("USE_GPU") if isinstance(env, Mapping) else None
        return {**env, "USE_GPU": str(flag)} if repr(flag) in ("0", "1") else env

    @field_validator("env")
    @classmethod
    def _settable(cls, env: dict[str, EnvValue]) -> dict[str, EnvValue]:
        for name, value in env.items():
            if not name or "=" in name or "\0" in f"{name}{value}":
                raise ValueError(f"{name!r} cannot be set as an environment variable")
            # `serve deploy` turns a name such as NO or ON into these.
            if name in ("true", "false"):
                raise ValueError(f"YAML has read a variable's name as {name}. Write it in quotes")
        return env

    @field_validator("allow_inputs")
    @classmethod
    def _prefixes_or_folders(cls, places: list[str]) -> list[str]:
        for place in places:
            is_prefix = re.fullmatch(r"https?://[\w.:\[\]-]+(/[^?#*]*)?", place)
            if not is_prefix and (not place or re.search(r"://|[*\0]", place)):
                raise ValueError(
                    "use folders, and URL prefixes such as https://example.com/images/, with no "
                    "wildcard, query or password"
                )
        return places

    @field_validator("multi_model", mode="before")
    @classmethod
    def _true_or_limits(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("app")
    @classmethod
    def _module_and_name(cls, app: str | None) -> str | None:
        if app is not None and not re.fullmatch(r"[\w-]+(\.[\w-]+)*:\w+(\.\w+)*(\(\))?", app):
            raise ValueError(f"use module:name, such as predictor:app, not {app!r}")
        return app

    @field_validator("command", mode="before")
    @classmethod
    def _program_and_arguments(cls, command: Any) -> Any:
        is_list = isinstance(command, list) and command and command[0] != ""
        if command is not None and not (is_list and all("\0" not in str(w) for w in command)):
            raise ValueError("use a list of a program and its arguments, such as [python, main.py]")
        return command

    @field_validator("workers", mode="before")
    @classmethod
    def _count_or_auto(cls, workers: Any) -> Any:
        if workers != "auto" and not re.fullmatch(r"[1-9]\d{0,3}", str(workers)):
            raise ValueError(f"use a whole number from 1 to 9999, or auto, not {workers!r}")
        return workers

    @field_validator("python", mode="before")
    @classmethod
    def _version_or_path(cls, python: Any) -> Any:
        if python is None or "/" in str(python):
            return python
        if python in (3.1, 3.2):
            raise ValueError(f'YAML reads {python}0 as {python}. Write it in quotes: "{python}0"')
        version = re.fullmatch(r"3\.(\d+)(\.\d+)?", str(python))
        if not version or int(version[1]) < 8:
            raise ValueError(
                f'use a version from "3.8" on, or the path of an interpreter, not {python!r}'
            )
        return version[0]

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
        if self.multi_model and self.batch.max_wait_ms:
            raise ValueError("with multi_model a batch is not waited for; remove batch.max_wait_ms")
        return self

    @model_validator(mode="after")
    def _one_way_to_serve(self) -> Self:
        if self.app and self.command:
            raise ValueError("set `app` or `command`, not both")
        for key, contract in (("app", "web"), ("command", "command")):
            if getattr(self, key) and self.contract not in (None, contract):
                raise ValueError(f"`{key}` is for the contract {contract}, so remove `contract`")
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
        if self.python and "/" in self.python:
            update["python"] = anchor(self.python, folder)
        if self.cortex.mounts:
            mounts = {address: anchor(path, folder) for address, path in self.cortex.mounts.items()}
            update["cortex"] = self.cortex.model_copy(update={"mounts": mounts})
        if self.allow_inputs:
            update["allow_inputs"] = [anchor(place, folder) for place in self.allow_inputs]
        if files := {k: v for k, v in self.env.items() if isinstance(v, FromFile)}:
            update["env"] = self.env | {
                name: FromFile(from_file=anchor(value.from_file, folder), key=value.key)
                for name, value in files.items()
            }
        return self.model_copy(update=update)

    def variables(self) -> dict[str, str]:
        """`env` with its secrets read on this node."""
        return {
            name: value if isinstance(value, str) else value.read(name)
            for name, value in self.env.items()
        }

    def secrets(self) -> list[str]:
        found = []
        for name, value in self.env.items():
            with suppress(ConfigError):  # `variables` reports a missing secret.
                found += [] if isinstance(value, str) else [value.read(name)]
        return found

    def private_values(self, public: Collection[str] = ()) -> list[str]:
        """The plain values of `env`, except those of the variables named in `public`."""
        return [
            value
            for name, value in self.env.items()
            if isinstance(value, str) and name not in public
        ]


def anchor(address: str, folder: Path) -> str:
    if not Address(address).is_local:
        return address
    return os.path.normpath(folder / os.path.expanduser(address))
