"""The resources and records that one operation works on, with its caller's permissions."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ....configs.endpoint import Endpoint
from ....configs.model import STATE_KEY_VARIABLE
from ....configs.sagemaker import Described, shapes
from ....configs.sagemaker.fields import Fields
from ....handlers.errors import Forbidden, Unavailable
from ....handlers.planning import variables
from ...requests.author import Author
from ...requests.hosting_call import AwsError, Call
from ...requests.rights import Rights
from .. import endpoints
from ..observation import Observation
from ..proposals import Context
from ..records import Key, Records
from ..resources import Resource, ResourceKind, Resources

ACCOUNT_ID = "000000000000"

_NOUNS: dict[ResourceKind, str] = {
    "endpoint-config": "endpoint configuration",
    "inference-component": "inference component",
}


@dataclass
class Account:
    call: Call
    records: Records
    resources: Resources
    seen: Observation
    default_args: Mapping[str, Any]
    context: Callable[[], Context]
    store_error: str | None = None  # set if the store could not be read in full

    @property
    def rights(self) -> Rights:
        return self.call.rights

    @property
    def author(self) -> Author:
        return Author(self.call.operation, self.rights)

    @cached_property
    def routes(self) -> dict[str, Endpoint]:
        """The serving endpoints, cached at first use. Normally the reconciler changes them."""
        return endpoints.serving(self.records)

    def forget_routes(self) -> None:
        """Drop the cached `routes`, after this operation has put a route in force."""
        vars(self).pop("routes", None)

    def require(self, name: str) -> None:
        """Refuses a caller who may not make this call on that name."""
        self.rights.require("deploy" if self.call.is_change else "read", name)

    def arn(self, kind: ResourceKind, name: str) -> str:
        if found := self.resources.get((kind, name)):
            return found.arn
        return f"arn:aws:sagemaker:{self.call.region}:{ACCOUNT_ID}:{kind}/{name}"

    def get(self, kind: ResourceKind, name: str) -> Resource:
        self.require(name)
        if not (found := self.resources.get((kind, name))):
            raise self.missing(kind, name)
        return found

    def all(self, kind: ResourceKind) -> list[Resource]:
        """Return every resource of this kind, including those that the caller's key may not see."""
        return [each for (own, _), each in self.resources.items() if own == kind]

    def create(self, kind: ResourceKind, name: str, request: Described, **fields: Any) -> Resource:
        self.require(name)
        if (kind, name) in self.resources:
            raise self.taken(kind, name)
        fields.setdefault("is_secret", _has_secrets(request))
        resource = Resource(
            kind=kind,
            name=name,
            arn=self.arn(kind, name),
            key=self.rights.key,
            tags={each["Key"]: each["Value"] for each in request.get("Tags", [])},
            request={key: value for key, value in request.items() if key != "Tags"},
            **fields,
        )
        if resource.is_secret and not self.context().keeps_secrets:
            raise Forbidden(
                f"The Environment of {name} may be secret, and others may read a store on S3. Set "
                f"{STATE_KEY_VARIABLE} before Ray starts, so that it is encrypted."
            )
        self.resources[kind, name] = resource
        return resource

    def update(self, resource: Resource, **fields: Any) -> Resource:
        changed = resource.model_copy(update={"modified_at": time.time(), **fields})
        self.resources[resource.kind, resource.name] = changed
        return changed

    def delete(self, resource: Resource) -> None:
        del self.resources[resource.kind, resource.name]

    def remove_records(self, keys: Iterable[Key]) -> None:
        for record in filter(None, map(self.records.get, keys)):
            record.remove()

    def require_whole(self) -> None:
        """Raise 503 if the store was not fully read.

        Terraform treats "not found" as deleted, and would drop the resource from its state.
        """
        if self.store_error:
            raise Unavailable(self.store_error)

    def missing(self, kind: ResourceKind, name: str) -> AwsError:
        self.require_whole()
        return AwsError(f'Could not find {_NOUNS.get(kind, kind)} "{name}".')

    def taken(self, kind: ResourceKind, name: str) -> AwsError:
        noun, arn = _NOUNS.get(kind, kind), self.arn(kind, name)
        return AwsError(f'Cannot create already existing {noun} "{arn}".')

    def reply(self, described: Described) -> Described:
        """Keep only the fields that the operation's reply defines and that the caller may see."""
        known = shapes.output_fields(self.call.service, self.call.operation)
        found = {key: described[key] for key in known if described.get(key) is not None}
        shows_variables = self.rights.may("deploy") and not self.rights.is_anonymous
        return found if shows_variables else _without_variables(found)


Run = Callable[[Account, Described], Described]
# The action that control's next step must take for a resource, or None if it must wait.
Due = Callable[[Account], None] | None


@dataclass(frozen=True)
class Operations:
    """A group of one service's operations, and which of their request fields are supported."""

    service: str
    fields: Fields
    by_name: Mapping[str, Run]


def _without_variables(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_variables, value))
    if not isinstance(value, dict):
        return value
    return {key: _without_variables(each) for key, each in value.items() if key != "Environment"}


def _has_secrets(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_secrets, value))
    if not isinstance(value, dict):
        return False
    return bool(variables.private(value.get("Environment", {}))) or any(
        _has_secrets(each) for key, each in value.items() if key != "Environment"
    )
