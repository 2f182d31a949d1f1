"""SageMaker's resources as its API describes them, and what every translation reads from them."""

import re
from typing import Any, Protocol
from urllib.parse import unquote

from ..imported import Imported
from . import fields

Described = dict[str, Any]


class Unreadable(Exception):
    pass


class Resources(Protocol):
    """Reads SageMaker's resources. Each method may raise `Unreadable`."""

    def describe(self, kind: str, name: str) -> Described: ...

    def components(self, endpoint: str) -> list[Described]: ...

    def etag(self, address: str) -> str | None: ...


def check_fields(made: Imported, kind: str, shape: Described) -> Described:
    """Add a message to `made` for each field of `shape` that is not carried. Return `shape`."""
    for field in fields.RESOURCES.unsupported(kind, shape):
        if remedy := fields.NOT_CARRIED.get(field):
            made.notes.append(f"Its {field} is not carried. {remedy}")
        else:
            why = fields.RESOURCES.why(field)
            made.unsupported.append(f"rehost does not support its {kind}'s {field}. {why}")
    return shape


def model_of(variant: Described) -> str | None:
    """Return the variant's model name. An override in its first instance pool takes precedence."""
    first = min(variant.get("InstancePools") or [{}], key=lambda each: each.get("Priority", 0))
    return first.get("ModelNameOverride") or variant.get("ModelName")


def holds_components(config: Described) -> bool:
    """Return whether the config is for inference components, so that a variant has no model."""
    return not all(map(model_of, config["ProductionVariants"]))


def as_s3(address: str) -> str:
    """Convert an object's HTTPS URL, which SageMaker also accepts, to an s3:// address."""
    host = r"s3[.-]?[\w.-]*amazonaws\.com(?:\.cn)?"
    if found := re.fullmatch(rf"https://(?:{host}/([^/]+)|([^/]+)\.{host})/(.*)", address):
        return f"s3://{found[1] or found[2]}/{unquote(found[3])}"
    return address
