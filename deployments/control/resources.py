"""What the store holds for each resource of SageMaker's API, beside the records of what runs."""

import time
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

# These kinds are spelled as in an ARN.
ResourceKind = Literal[
    "model",
    "endpoint-config",
    "endpoint",
    "inference-component",
    "transform-job",
    "scalable-target",
]
ResourceKey = tuple[ResourceKind, str]


class Resource(BaseModel):
    """A resource is immutable, so a change replaces it with a changed copy."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: ResourceKind
    name: str
    arn: str
    created_at: float = Field(default_factory=time.time)
    modified_at: float = Field(default_factory=time.time)
    key: str | None = None  # the name of the API key that last changed it
    tags: dict[str, str] = {}
    status: str | None = None
    failure: str | None = None
    request: dict[str, Any] = Field(default={}, repr=False)  # as it was sent, without its tags
    state: dict[str, Any] = Field(default={}, repr=False)  # further data, which depends on the kind
    is_secret: bool = False  # whether `request` and `state` may hold a secret


Resources = dict[ResourceKey, Resource]
