"""An endpoint: a name that routes to models. docs/endpoints.md describes each key."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from .addresses import Address
from .model import NAME, anchor
from .settings import Settings

DEFAULT_VARIANT = "AllTraffic"
_ROUTING_KEYS = ("model", "variants", "pipeline", "targets")


def _check_name(name: str) -> str:
    """Restrict a name's characters, since it is used in URLs, headers and capture paths."""
    if not NAME.fullmatch(name):
        raise ValueError(f"{name[:200]!r} is no name. Use up to 128 letters, digits and any of ._-")
    return name


def _check_place(address: str) -> str:
    parsed = Address(address)
    if not (parsed.is_local or parsed.is_s3) or not parsed.path or "://" in parsed.path:
        raise ValueError(f"use a folder or an s3:// prefix, not {address!r}")
    return address


def _check_s3_prefix(address: str) -> str:
    parsed = Address(address)
    if not (parsed.is_s3 and parsed.bucket) or "*" in address:
        raise ValueError(f"use an s3:// prefix with no `*`, not {address!r}")
    return address


def _require_s3(kms_key: str | None, *addresses: str | None) -> None:
    for address in addresses:
        if kms_key and address and not Address(address).is_s3:
            raise ValueError(f"kms_key cannot encrypt the folder {address}. Use an s3:// prefix")


Name = Annotated[str, AfterValidator(_check_name)]
Reference = Annotated[str, Field(min_length=1)]
Place = Annotated[str, AfterValidator(_check_place)]
KmsKey = Annotated[str, Field(min_length=1)]
Percent = Annotated[float, Field(ge=0, le=100)]


class Variant(Settings):
    model: Reference
    weight: NonNegativeFloat = 1


class Shadow(Settings):
    model: Reference
    percent: Percent = 100


class Capture(Settings):
    destination: Place
    percent: Percent = 100
    input: bool = True
    output: bool = True
    csv_types: list[str] = ["text/csv"]
    json_types: list[str] = ["application/json"]
    max_disk_mb: PositiveFloat = 1024
    kms_key: KmsKey | None = None

    @model_validator(mode="after")
    def _check_kms_key(self) -> Self:
        _require_s3(self.kms_key, self.destination)
        return self


class Async(Settings):
    output: Place
    failure: Place | None = None
    inputs: list[Annotated[str, AfterValidator(_check_s3_prefix)]] | None = None
    kms_key: KmsKey | None = None
    max_concurrency: PositiveInt | None = None
    max_backlog: PositiveInt = 10_000

    @model_validator(mode="after")
    def _check_kms_key(self) -> Self:
        _require_s3(self.kms_key, self.output, self.failure)
        return self

    @property
    def allowed_inputs(self) -> list[str]:
        """The allowed input prefixes.

        Each ends in a slash, so that `s3://logs` does not allow `s3://logs-of-others`.
        """
        output = Address(self.output)
        default = [f"s3://{output.bucket}"] if output.is_s3 and output.bucket else []
        given = default if self.inputs is None else self.inputs
        return [f"{each.rstrip('/')}/" for each in given]


class Endpoint(Settings):
    model: Reference | None = None
    variants: dict[Name, Variant] = {}
    pipeline: list[Reference] = []
    targets: dict[Name, Reference] = {}
    shadow: Shadow | None = None
    capture: Capture | None = None
    asynchronous: Async | None = Field(default=None, alias="async")
    timeout_s: PositiveFloat | None = None
    route_prefix: str | None = Field(default=None, pattern=r"^(/[^/{}?#\s]+)+$")

    @model_validator(mode="after")
    def _check_routing(self) -> Self:
        if sum(bool(getattr(self, key)) for key in _ROUTING_KEYS) != 1:
            raise ValueError(f"set exactly one of {', '.join(_ROUTING_KEYS)}")
        if self.variants and not any(each.weight for each in self.variants.values()):
            raise ValueError("give one of the variants a weight above 0")
        if self.timeout_s and not self.pipeline:
            raise ValueError("timeout_s is for a pipeline. Set it in the model's args")
        return self

    @property
    def answering(self) -> list[str]:
        """The models and endpoints that may contribute to a response: all but the shadow."""
        variants = [each.model for each in self.variants.values()]
        return [*filter(None, [self.model]), *variants, *self.pipeline, *self.targets.values()]

    @property
    def references(self) -> list[str]:
        return [*self.answering, *([self.shadow.model] if self.shadow else [])]

    def anchored(self, folder: Path) -> Self:
        update: dict[str, Any] = {}
        if capture := self.capture:
            destination = anchor(capture.destination, folder)
            update["capture"] = capture.model_copy(update={"destination": destination})
        if asynchronous := self.asynchronous:
            output, failure = (
                anchor(p or asynchronous.output, folder) for p in (None, asynchronous.failure)
            )
            update["asynchronous"] = asynchronous.model_copy(
                update={"output": output, "failure": failure}
            )
        return self.model_copy(update=update)


def is_model(reference: str, owner: str, endpoints: Mapping[str, Endpoint]) -> bool:
    """Return whether an endpoint's reference is to a model rather than to another endpoint.

    A reference to the endpoint's own name means the model of that name.
    """
    return reference == owner or reference not in endpoints


def models_of(name: str, endpoints: Mapping[str, Endpoint], shadows: bool = False) -> list[str]:
    """The models that an endpoint leads to, through other endpoints too."""
    found: list[str] = []
    for each in endpoints[name].references if shadows else endpoints[name].answering:
        found += [each] if is_model(each, name, endpoints) else models_of(each, endpoints, shadows)
    return list(dict.fromkeys(found))


def require_sound(endpoints: Mapping[str, Endpoint]) -> None:
    """Raises `ValueError` for a cycle, or for a route_prefix that two endpoints have."""
    graph = {name: set(each.references) - {name} for name, each in endpoints.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        raise ValueError(f"they form a cycle: {' -> '.join(reversed(error.args[1]))}") from None
    owners: dict[str, str] = {}
    for name, each in endpoints.items():
        if each.route_prefix and owners.setdefault(each.route_prefix, name) != name:
            raise ValueError(f"{owners[each.route_prefix]} and {name} have one route_prefix")
