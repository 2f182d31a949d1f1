"""The operations of Application Auto Scaling.

Terraform makes several calls in a row without waiting. So each call is only stored, and
`scaling.py` applies it to the models once no other change is in progress.
"""

import os
import time

from ....configs.sagemaker import Described
from ....configs.sagemaker.fields import Fields
from ...requests.hosting_call import AwsError
from ..resources import Resource
from . import listing, scaling, tags
from .account import ACCOUNT_ID, Account, Operations
from .fleets import Fleet

_TARGET = "ServiceNamespace ResourceId ScalableDimension"
_SERVED = {
    "ServiceNamespace": "sagemaker",
    "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
}
_ROLE = (
    f"arn:aws:iam::{ACCOUNT_ID}:role/aws-service-role/sagemaker.application-autoscaling."
    "amazonaws.com/AWSServiceRoleForApplicationAutoScaling_SageMakerEndpoint"
)


def register(account: Account, request: Described) -> Described:
    name, variant = _named(account, request)
    fleet, resource_id = Fleet.find(account, name), request["ResourceId"]
    if fleet.holds_components or not (found := scaling.variant_named(fleet, variant)):
        raise AwsError(f'Could not find variant "{variant}" among the models of {name}.')
    for record in scaling.models_of(account, found):
        scaling.require_scalable(account, record)
    _require_unshared_models(account, resource_id, found.models)
    earlier = scaling.registered(account, resource_id)
    if earlier and request.get("Tags"):
        raise AwsError("The scalable target exists, so change its tags with TagResource.")
    given = (earlier.request if earlier else {}) | {k: v for k, v in request.items() if k != "Tags"}
    if not 0 <= given.get("MinCapacity", -1) <= given.get("MaxCapacity", 0) > 0:
        raise AwsError("Give a MinCapacity from 0, and a MaxCapacity from 1 that is not below it.")
    arn = f"arn:aws:application-autoscaling:{account.call.region}:{ACCOUNT_ID}:{scaling.KIND}/"
    resource = earlier or Resource(
        kind=scaling.KIND,
        name=resource_id,
        arn=arn + os.urandom(18).hex(),
        tags=request.get("Tags", {}),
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
    if metric not in scaling.METRICS:
        raise AwsError(
            f"rehost supports only a PredefinedMetricType of {' or '.join(scaling.METRICS)}."
        )
    if tracking["TargetValue"] <= 0 or any(tracking.get(key, 0) < 0 for key in scaling.COOLDOWNS):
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


def _require_unshared_models(account: Account, resource_id: str, models: list[str]) -> None:
    """Refuse a target whose models another target already scales.

    Variants in the Serve config may share a model, and the two targets would then conflict.
    """
    for other in account.all(scaling.KIND):
        name, variant = scaling.parsed(other.name)
        found = other.name != resource_id and scaling.variant_named(Fleet(account, name), variant)
        if found and (shared := set(models) & set(found.models)):
            raise AwsError(f"Another variant's scalable target already scales {min(shared)}.")


def _named(account: Account, request: Described) -> tuple[str, str]:
    for key, served in _SERVED.items():
        if request[key] != served:
            raise AwsError(f"rehost supports only a {key} of {served}.")
    name, variant = scaling.parsed(request["ResourceId"])
    account.require(name)
    return name, variant


def _get(account: Account, request: Described) -> Resource:
    name, _ = _named(account, request)
    if not (found := scaling.registered(account, request["ResourceId"])):
        raise AwsError(
            f"No scalable target registered for service namespace: sagemaker, resource ID: "
            f"{request['ResourceId']}, scalable dimension: {request['ScalableDimension']}",
            "ObjectNotFoundException",
        )
    Fleet.find(account, name)
    return found


def _visible(account: Account) -> list[Resource]:
    account.require_whole()
    found = [each for each in account.all(scaling.KIND) if each.status != "Deleting"]
    return [each for each in found if account.rights.covers(scaling.parsed(each.name)[0])]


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
