"""Application Auto Scaling's calls, which set the `replicas` of a variant's models.

Terraform makes several in a row without waiting. So each is only stored, and the models follow
with a new revision once no other change is in the way.
"""

import os
import re
import time
from functools import partial
from typing import Any

from ....configs import Autoscaling
from ....configs.sagemaker import Described, translation
from ....configs.sagemaker.fields import Fields
from ....configs.sagemaker.translation import Bounds, Policies
from ...cluster.model_info import salvaged
from ...requests.author import Author
from ...requests.hosting_call import AwsError
from ...requests.rights import Rights
from .. import changes, permissions
from ..records import Key, Record, Revision
from ..resources import Resource
from . import listing, tags
from .account import ACCOUNT_ID, Account, Due, Operations
from .fleets import SCALING, Fleet, Variant

_KIND = "scalable-target"
_RESIZING = "UpdateEndpointWeightsAndCapacities"
_TARGET = "ServiceNamespace ResourceId ScalableDimension"
_SERVED = {
    "ServiceNamespace": "sagemaker",
    "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
}
_METRICS = {
    "SageMakerVariantInvocationsPerInstance": "per_minute",
    "SageMakerVariantConcurrentRequestsPerModelHighResolution": "concurrent",
}
_COOLDOWNS = {"ScaleInCooldown": "downscale_delay_s", "ScaleOutCooldown": "upscale_delay_s"}
_ROLE = (
    f"arn:aws:iam::{ACCOUNT_ID}:role/aws-service-role/sagemaker.application-autoscaling."
    "amazonaws.com/AWSServiceRoleForApplicationAutoScaling_SageMakerEndpoint"
)


def register(account: Account, request: Described) -> Described:
    name, variant = _named(account, request)
    fleet, resource_id = Fleet.find(account, name), request["ResourceId"]
    if fleet.holds_components or not (found := _variant(fleet, variant)):
        raise AwsError(f'Could not find variant "{variant}" among the models of {name}.')
    for record in _models(account, found):
        _require_scalable(account, record)
    earlier = _registered(account, resource_id)
    if earlier and request.get("Tags"):
        raise AwsError("The scalable target exists, so change its tags with TagResource.")
    given = (earlier.request if earlier else {}) | {k: v for k, v in request.items() if k != "Tags"}
    if not 0 <= given.get("MinCapacity", -1) <= given.get("MaxCapacity", 0) > 0:
        raise AwsError("Give a MinCapacity from 0, and a MaxCapacity from 1 that is not below it.")
    arn = f"arn:aws:application-autoscaling:{account.call.region}:{ACCOUNT_ID}:{_KIND}/"
    resource = earlier or Resource(
        kind=_KIND, name=resource_id, arn=arn + os.urandom(18).hex(), tags=request.get("Tags", {})
    )
    account.update(resource, request=given, status="Changing", key=account.rights.key)
    return {"ScalableTargetARN": resource.arn}


def deregister(account: Account, request: Described) -> Described:
    account.update(_get(account, request), status="Deleting", key=account.rights.key)
    return {}


def put_policy(account: Account, request: Described) -> Described:
    resource, name = _get(account, request), request["PolicyName"]
    tracking = request.get("TargetTrackingScalingPolicyConfiguration", {})
    if request.get("PolicyType") != "TargetTrackingScaling" or not tracking:
        raise AwsError("rehost supports only a PolicyType of TargetTrackingScaling.")
    metric = tracking.get("PredefinedMetricSpecification", {}).get("PredefinedMetricType")
    if metric not in _METRICS:
        raise AwsError(f"rehost supports only a PredefinedMetricType of {' or '.join(_METRICS)}.")
    if tracking["TargetValue"] <= 0 or any(tracking.get(key, 0) < 0 for key in _COOLDOWNS):
        raise AwsError("TargetValue must be above 0, and no cooldown may be below 0.")
    earlier = resource.state.get("policy", {})
    if earlier and earlier["PolicyName"] != name:
        raise AwsError(f"A variant has one policy here. Change or delete {earlier['PolicyName']}.")
    arn = (
        f"arn:aws:autoscaling:{account.call.region}:{ACCOUNT_ID}:scalingPolicy:"
        f"{os.urandom(16).hex()}:resource/sagemaker/{resource.name}:policyName/{name}"
    )
    own = {"PolicyARN": arn, "CreationTime": time.time(), "Alarms": []}
    policy = request | {key: earlier.get(key, value) for key, value in own.items()}
    account.update(resource, state={"policy": policy}, status="Changing", key=account.rights.key)
    return account.reply(policy)


def delete_policy(account: Account, request: Described) -> Described:
    resource = _get(account, request)
    if resource.state.get("policy", {}).get("PolicyName") != request["PolicyName"]:
        raise AwsError(
            f"No scaling policy found for resource ID: {resource.name}, policy name: "
            f"{request['PolicyName']}",
            "ObjectNotFoundException",
        )
    account.update(resource, state={}, status="Changing", key=account.rights.key)
    return {}


def describe_targets(account: Account, request: Described) -> Described:
    suspended = dict.fromkeys(
        ["DynamicScalingInSuspended", "DynamicScalingOutSuspended", "ScheduledScalingSuspended"],
        False,
    )
    found = [
        {"RoleARN": _ROLE, **each.request}
        | {"SuspendedState": suspended | each.request.get("SuspendedState", {})}
        | {"CreationTime": each.created_at, "ScalableTargetARN": each.arn}
        for each in _matching(account, request, request.get("ResourceIds"))
    ]
    return listing.page("ScalableTargets", found, request, ["ResourceId"])


def describe_policies(account: Account, request: Described) -> Described:
    ids = [request["ResourceId"]] if "ResourceId" in request else None
    policies = [each.state["policy"] for each in _matching(account, request, ids) if each.state]
    names = request.get("PolicyNames")
    found = [each for each in policies if not names or each["PolicyName"] in names]
    return listing.page("ScalingPolicies", found, request, ["ResourceId"])


def list_tags(account: Account, request: Described) -> Described:
    return {"Tags": _with_arn(account, request).tags}


def tag(account: Account, request: Described) -> Described:
    tags.change(account, _with_arn(account, request), added=request["Tags"])
    return {}


def untag(account: Account, request: Described) -> Described:
    tags.change(account, _with_arn(account, request), removed=request["TagKeys"])
    return {}


def targets_of(account: Account, endpoint: str) -> list[Resource]:
    return [each for each in account.all(_KIND) if _parsed(each.name)[0] == endpoint]


def of_operator(account: Account, fleet: Fleet) -> dict[str, dict[str, Any]]:
    """By variant, the autoscaling that the Serve config or a command gave it, and no target."""
    found = {}
    for variant in fleet.variants:
        if (_KIND, translation.variant_id(fleet.name, variant.name)) in account.resources:
            continue
        for serving in fleet.revisions(variant.models[:1]):
            if isinstance(replicas := _replicas(serving), Autoscaling):
                now = replicas.model_dump(exclude_unset=True, exclude={"initial"})
                now["min"] = replicas.min
                is_own = not serving.label and serving.via not in (SCALING, _RESIZING)
                if is_own or now == fleet.state.autoscaling.get(variant.name):
                    found[variant.name] = now
    return found


def of_variants(account: Account, fleet: Fleet, config: Described) -> tuple[Bounds, Policies]:
    """How the variants of a new config are to scale."""
    bounds, policies, inherited = {}, {}, of_operator(account, fleet)
    for variant in [*config["ProductionVariants"], *config.get("ShadowProductionVariants", [])]:
        name = translation.variant_id(fleet.name, label := variant["VariantName"])
        if target := _registered(account, name):
            bounds[name], policies[name] = _bounds(target), _policy(target)
        elif own := inherited.get(label):
            bounds[name], policies[name] = (own["min"], own["max"]), own
            if variant.get("InitialInstanceCount", 1) > own["max"]:
                raise AwsError(
                    f"{label} scales by itself up to {own['max']}, which is below its "
                    "InitialInstanceCount. Raise that limit with RegisterScalableTarget."
                )
    return bounds, policies


def require_kept(account: Account, fleet: Fleet, config: Described) -> None:
    """As on SageMaker, an update neither drops a registered variant nor changes its machines."""
    old, new = (
        {
            each["VariantName"]: each.get("InstanceType")
            for each in given.get("ProductionVariants", [])
        }
        for given in (fleet.config or {}, config)
    )
    for name in (each.name for each in fleet.variants if not each.is_shadow):
        is_changed = name not in new or new[name] != old.get(name, new[name])
        if is_changed and _registered(account, translation.variant_id(fleet.name, name)):
            raise AwsError(
                f'The variant(s) "[{name}]" must be deregistered as scalable targets with '
                "Application Auto Scaling before they can be removed or have their instance type "
                "updated."
            )


def resize(account: Account, fleet: Fleet, variant: Variant, count: int) -> list[Key]:
    """For UpdateEndpointWeightsAndCapacities. Returns the models that get a revision."""
    target = _registered(account, translation.variant_id(fleet.name, variant.name))
    if target or variant.name in of_operator(account, fleet):
        if count == fleet.count(variant):
            return []
        raise AwsError(
            f"{variant.name} scales by itself, so it takes no DesiredInstanceCount. Change its "
            "MinCapacity with RegisterScalableTarget."
        )
    wanted = translation.replicas(count, None)
    records = [each for each in _models(account, variant) if not _has(each, wanted)]
    for record in records:
        _require_scalable(account, record)
        _release(account, record, wanted, account.author)
    return [("model", each.name) for each in records]


def due(account: Account, resource: Resource) -> Due:
    """A target also holds after a `rehost deploy` or `rollback` that has other `replicas`."""
    name, label = _parsed(resource.name)
    fleet = Fleet(account, name)
    if fleet.exists and fleet.status in ("Creating", "Updating"):
        return None
    if not (fleet.exists and (variant := _variant(fleet, label))):
        return lambda account: account.delete(resource)
    records = _models(account, variant)
    if any(each.changing or each.canary for each in records):
        return None
    if resource.status == "Deleting":
        wanted = max(fleet.count(variant), 1)
        behind = [e for e in records if e.serving and not isinstance(_replicas(e.serving), int)]
    else:
        wanted = translation.replicas(0, _bounds(resource), _policy(resource))
        behind = [each for each in records if not _has(each, wanted)]
    # A revision that failed shows in the history and as FailureReason, and is not tried again.
    untried = [each.name for each in behind if not _has_failed_since(each, resource.modified_at)]
    return partial(_follow, resource, untried, wanted) if untried or resource.status else None


def _follow(resource: Resource, models: list[str], wanted: Any, account: Account) -> None:
    for name in models:
        author = Author(SCALING, Rights(resource.key))
        _release(account, account.records["model", name], wanted, author)
    if not models and resource.status == "Deleting":
        account.delete(resource)
    elif not models:
        account.update(resource, status=None)


def _release(account: Account, record: Record, replicas: Any, author: Author) -> None:
    """The version stays, so that scaling never brings in new content of the source."""
    if serving := record.serving:
        entry = serving.entry | {"args": serving.entry["args"] | {"replicas": replicas}}
        kept: dict[str, Any] = {"version": serving.version, "label": serving.label}
        changes.deploy(account.records, ("model", record.name), entry, author, **kept)


def _require_scalable(account: Account, record: Record) -> None:
    account.require(record.name)
    entry = record.serving.entry if record.serving else {}
    permissions.require_storable(record.name, entry, account.context().keeps_secrets)
    require_no_count(record.name, entry)
    if record.serving and record.serving.lacks_secrets:
        raise AwsError(f"The store did not keep {record.name}'s variables. Deploy it from a file.")


def require_no_count(name: str, entry: dict[str, Any]) -> None:
    """Ray's own options would win over `replicas`."""
    counted = {"num_replicas", "autoscaling_config"}
    if any(counted & each.keys() for each in entry.get("deployments") or []):
        raise AwsError(f"{name} has its count under `deployments`. Give it as `replicas` first.")


def _has(record: Record, wanted: int | dict[str, Any]) -> bool:
    now = _replicas(record.serving) if record.serving else None
    if isinstance(now, Autoscaling) and isinstance(wanted, dict):
        return (
            now.model_copy(update={"initial": None}).model_dump()
            == Autoscaling(**wanted).model_dump()
        )
    return now in (wanted, None)


def _has_failed_since(record: Record, moment: float) -> bool:
    last = record.revisions[-1]
    return last.via == SCALING and last.outcome == "failed" and last.created_at > moment


def _replicas(revision: Revision) -> int | Autoscaling:
    return salvaged(revision.entry.get("args", {})).replicas


def _bounds(target: Resource) -> tuple[int, int]:
    return target.request["MinCapacity"], target.request["MaxCapacity"]


def _policy(target: Resource) -> dict[str, Any]:
    if not (policy := target.state.get("policy")):
        return {}
    tracking = policy["TargetTrackingScalingPolicyConfiguration"]
    metric = _METRICS[tracking["PredefinedMetricSpecification"]["PredefinedMetricType"]]
    # Terraform sends 0 for a cooldown that is not set.
    delays = {own: tracking[key] for key, own in _COOLDOWNS.items() if tracking.get(key)}
    return {"target": tracking["TargetValue"], "metric": metric, **delays}


def _variant(fleet: Fleet, name: str) -> Variant | None:
    return next((each for each in fleet.variants if each.name == name), None)


def _models(account: Account, variant: Variant) -> list[Record]:
    return list(filter(None, (account.records.get(("model", name)) for name in variant.models)))


def _parsed(resource_id: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"endpoint/([^/]+)/variant/([^/]+)", resource_id)):
        raise AwsError("rehost supports only a ResourceId of the form endpoint/NAME/variant/NAME.")
    return found[1], found[2]


def _named(account: Account, request: Described) -> tuple[str, str]:
    for key, served in _SERVED.items():
        if request[key] != served:
            raise AwsError(f"rehost supports only a {key} of {served}.")
    name, variant = _parsed(request["ResourceId"])
    account.require(name)
    return name, variant


def _registered(account: Account, resource_id: str) -> Resource | None:
    found = account.resources.get((_KIND, resource_id))
    return found if found and found.status != "Deleting" else None


def _get(account: Account, request: Described) -> Resource:
    name, _ = _named(account, request)
    if not (found := _registered(account, request["ResourceId"])):
        raise AwsError(
            f"No scalable target registered for service namespace: sagemaker, resource ID: "
            f"{request['ResourceId']}, scalable dimension: {request['ScalableDimension']}",
            "ObjectNotFoundException",
        )
    Fleet.find(account, name)
    return found


def _visible(account: Account) -> list[Resource]:
    account.require_whole()
    found = [each for each in account.all(_KIND) if each.status != "Deleting"]
    return [each for each in found if account.rights.covers(_parsed(each.name)[0])]


def _matching(account: Account, request: Described, ids: list[str] | None) -> list[Resource]:
    is_served = all(request.get(key, served) == served for key, served in _SERVED.items())
    return [each for each in _visible(account) if is_served and (not ids or each.name in ids)]


def _with_arn(account: Account, request: Described) -> Resource:
    for each in _visible(account):
        if each.arn == request["ResourceARN"]:
            return each
    raise AwsError("No scalable target has that ARN.", "ResourceNotFoundException")


_PAGING = "ServiceNamespace ScalableDimension MaxResults NextToken"
_NOT_SUSPENDED = "Give the same MinCapacity and MaxCapacity to hold a count."
_ONLY_TRACKING = "Use TargetTrackingScaling, with a PredefinedMetricSpecification."
OPERATIONS = Operations(
    "application-autoscaling",
    Fields(
        {
            "RegisterScalableTarget": f"{_TARGET} MinCapacity MaxCapacity SuspendedState Tags",
            "DeregisterScalableTarget": _TARGET,
            "DescribeScalableTargets": f"{_PAGING} ResourceIds",
            "PutScalingPolicy": f"""{_TARGET} PolicyName PolicyType
                TargetTrackingScalingPolicyConfiguration""",
            "TargetTrackingScalingPolicyConfiguration": """TargetValue PredefinedMetricSpecification
                ScaleInCooldown ScaleOutCooldown""",
            "PredefinedMetricSpecification": "PredefinedMetricType",
            "DeleteScalingPolicy": f"{_TARGET} PolicyName",
            "DescribeScalingPolicies": f"{_PAGING} ResourceId PolicyNames",
            "ListTagsForResource": "ResourceARN",
            "TagResource": "ResourceARN Tags",
            "UntagResource": "ResourceARN TagKeys",
        },
        echoed="RoleARN ScheduledScalingSuspended ResourceLabel",
        refused={
            "DynamicScalingInSuspended": _NOT_SUSPENDED,
            "DynamicScalingOutSuspended": _NOT_SUSPENDED,
            "DisableScaleIn": "Give a long ScaleInCooldown, or a higher MinCapacity.",
            "StepScalingPolicyConfiguration": _ONLY_TRACKING,
            "PredictiveScalingPolicyConfiguration": _ONLY_TRACKING,
            "CustomizedMetricSpecification": _ONLY_TRACKING,
        },
    ),
    {
        "RegisterScalableTarget": register,
        "DeregisterScalableTarget": deregister,
        "DescribeScalableTargets": describe_targets,
        "PutScalingPolicy": put_policy,
        "DeleteScalingPolicy": delete_policy,
        "DescribeScalingPolicies": describe_policies,
        "ListTagsForResource": list_tags,
        "TagResource": tag,
        "UntagResource": untag,
    },
)
