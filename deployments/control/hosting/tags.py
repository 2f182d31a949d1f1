"""The tags of SageMaker's resources. They are stored and returned, but have no effect."""

from collections.abc import Collection, Mapping

from ....configs.sagemaker import Described
from ....configs.sagemaker.fields import Fields
from ...requests.hosting_call import AwsError
from ..resources import Resource, ResourceKind
from . import listing, stand_ins
from .account import Account, Operations
from .fleets import Fleet

_KINDS: tuple[ResourceKind, ...] = (
    "model",
    "endpoint-config",
    "endpoint",
    "inference-component",
    "transform-job",
)
_MOST = 50


def change(
    account: Account,
    resource: Resource,
    added: Mapping[str, str] | None = None,
    removed: Collection[str] = (),
) -> None:
    tags = {key: value for key, value in resource.tags.items() if key not in removed}
    if len(tags := tags | dict(added or {})) > _MOST:
        raise AwsError(f"A resource can have {_MOST} tags.")
    account.update(resource, tags=tags, modified_at=resource.modified_at)


def add(account: Account, request: Described) -> Described:
    added = {each["Key"]: each["Value"] for each in request["Tags"]}
    change(account, _taggable(account, request), added)
    return {"Tags": request["Tags"]}


def delete(account: Account, request: Described) -> Described:
    change(account, _taggable(account, request), removed=request["TagKeys"])
    return {}


def list_all(account: Account, request: Described) -> Described:
    resource = _find(account, *_parsed(request))
    tags = [
        {"Key": key, "Value": value} for key, value in (resource.tags if resource else {}).items()
    ]
    return listing.page("Tags", tags, request, ["Key"])


def _parsed(request: Described) -> tuple[ResourceKind, str]:
    given, _, name = request["ResourceArn"].split(":", 5)[5].partition("/")
    for kind in _KINDS:
        if kind == given:
            return kind, name
    raise AwsError(f"rehost keeps tags only for these kinds: {', '.join(_KINDS)}.")


def _find(account: Account, kind: ResourceKind, name: str) -> Resource | None:
    """Return the resource, or None for a name that exists but was not made through this API."""
    if kind == "endpoint":
        return Fleet.find(account, name).resource
    is_stand_in = kind in ("model", "endpoint-config") and stand_ins.find(account, name)
    return (
        None if is_stand_in and (kind, name) not in account.resources else account.get(kind, name)
    )


def _taggable(account: Account, request: Described) -> Resource:
    kind, name = _parsed(request)
    if found := _find(account, kind, name):
        return found
    if kind != "endpoint":
        raise AwsError(f"{name} only describes a revision, and takes no tags. Tag its endpoint.")
    fleet = Fleet(account, name)
    return fleet.save(modified_at=fleet.created_at)


OPERATIONS = Operations(
    "sagemaker",
    Fields(
        {
            "AddTags": "ResourceArn Tags",
            "Tags": "Key Value",
            "DeleteTags": "ResourceArn TagKeys",
            "ListTags": "ResourceArn NextToken MaxResults",
        }
    ),
    {"AddTags": add, "DeleteTags": delete, "ListTags": list_all},
)
