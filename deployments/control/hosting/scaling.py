"""Computes the `replicas` of a variant's models, and applies them with a new revision."""

import re
from functools import partial
from typing import Any

from ....configs import Autoscaling
from ....configs.sagemaker import Described, capacity
from ....configs.sagemaker.capacity import Bounds, Policies
from ...cluster.model_info import salvaged
from ...requests.author import Author
from ...requests.hosting_call import AwsError
from ...requests.rights import Rights
from .. import changes, permissions
from ..records import Key, Record, Revision
from ..resources import Resource
from .account import Account, Due
from .fleets import SCALING, Fleet, Variant

KIND = "scalable-target"
_RESIZING = "UpdateEndpointWeightsAndCapacities"
METRICS = {
    "SageMakerVariantInvocationsPerInstance": "per_minute",
    "SageMakerVariantConcurrentRequestsPerModelHighResolution": "concurrent",
}
COOLDOWNS = {"ScaleInCooldown": "downscale_delay_s", "ScaleOutCooldown": "upscale_delay_s"}


def targets_of(account: Account, endpoint: str) -> list[Resource]:
    return [each for each in account.all(KIND) if parsed(each.name)[0] == endpoint]


def of_operator(account: Account, fleet: Fleet) -> dict[str, dict[str, Any]]:
    """Return the autoscaling settings from the Serve config or the command line, by variant.

    Variants that have a scalable target are left out.
    """
    found = {}
    for variant in fleet.variants:
        if (KIND, capacity.variant_id(fleet.name, variant.name)) in account.resources:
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
    """Return the scaling bounds and policies for the variants of a new config."""
    bounds, policies, inherited = {}, {}, of_operator(account, fleet)
    for variant in [*config["ProductionVariants"], *config.get("ShadowProductionVariants", [])]:
        name = capacity.variant_id(fleet.name, label := variant["VariantName"])
        if target := registered(account, name):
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
    """As SageMaker does, refuse to drop a registered variant or to change its instance type."""
    old, new = (
        {
            each["VariantName"]: each.get("InstanceType")
            for each in given.get("ProductionVariants", [])
        }
        for given in (fleet.config or {}, config)
    )
    for name in (each.name for each in fleet.variants if not each.is_shadow):
        is_changed = name not in new or new[name] != old.get(name, new[name])
        if is_changed and registered(account, capacity.variant_id(fleet.name, name)):
            raise AwsError(
                f'The variant(s) "[{name}]" must be deregistered as scalable targets with '
                "Application Auto Scaling before they can be removed or have their instance type "
                "updated."
            )


def resize(account: Account, fleet: Fleet, variant: Variant, count: int) -> list[Key]:
    """Set a variant's instance count, for UpdateEndpointWeightsAndCapacities.

    Returns the models that get a new revision.
    """
    target = registered(account, capacity.variant_id(fleet.name, variant.name))
    if target or variant.name in of_operator(account, fleet):
        if count == fleet.count(variant):
            return []
        raise AwsError(
            f"{variant.name} scales by itself, so it takes no DesiredInstanceCount. Change its "
            "MinCapacity with RegisterScalableTarget."
        )
    wanted = capacity.replicas(count, None)
    records = [each for each in models_of(account, variant) if not _has(each, wanted)]
    for record in records:
        require_scalable(account, record)
        _release(account, record, wanted, account.author)
    return [("model", each.name) for each in records]


def due(account: Account, resource: Resource) -> Due:
    """Return the action that makes the variant's models match this scalable target, if any.

    The target also applies after a `rehost deploy` or `rollback` that set other `replicas`.
    """
    name, label = parsed(resource.name)
    fleet = Fleet(account, name)
    if fleet.exists and fleet.status in ("Creating", "Updating"):
        return None
    if not (fleet.exists and (variant := variant_named(fleet, label))):
        return lambda account: account.delete(resource)
    records = models_of(account, variant)
    if any(each.changing or each.canary for each in records):
        return None
    if resource.status == "Deleting":
        wanted = max(fleet.count(variant), 1)
        behind = [e for e in records if e.serving and not isinstance(_replicas(e.serving), int)]
    else:
        wanted = capacity.replicas(0, _bounds(resource), _policy(resource))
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
    """Release new `replicas` with the same source version, so that scaling loads no new files."""
    if serving := record.serving:
        entry = serving.entry | {"args": serving.entry["args"] | {"replicas": replicas}}
        kept: dict[str, Any] = {"version": serving.version, "label": serving.label}
        changes.deploy(account.records, ("model", record.name), entry, author, **kept)


def require_scalable(account: Account, record: Record) -> None:
    account.require(record.name)
    entry = record.serving.entry if record.serving else {}
    permissions.require_storable(record.name, entry, account.context().keeps_secrets)
    require_no_count(record.name, entry)
    if record.serving and record.serving.lacks_secrets:
        raise AwsError(f"The store did not keep {record.name}'s variables. Deploy it from a file.")


def require_no_count(name: str, entry: dict[str, Any]) -> None:
    """Refuse an entry that sets Ray's own replica options, which would override `replicas`."""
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
    metric = METRICS[tracking["PredefinedMetricSpecification"]["PredefinedMetricType"]]
    # Terraform sends 0 for a cooldown that is not set.
    delays = {own: tracking[key] for key, own in COOLDOWNS.items() if tracking.get(key)}
    return {"target": tracking["TargetValue"], "metric": metric, **delays}


def variant_named(fleet: Fleet, name: str) -> Variant | None:
    return next((each for each in fleet.variants if each.name == name), None)


def models_of(account: Account, variant: Variant) -> list[Record]:
    return list(filter(None, (account.records.get(("model", name)) for name in variant.models)))


def parsed(resource_id: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"endpoint/([^/]+)/variant/([^/]+)", resource_id)):
        raise AwsError("rehost supports only a ResourceId of the form endpoint/NAME/variant/NAME.")
    return found[1], found[2]


def registered(account: Account, resource_id: str) -> Resource | None:
    found = account.resources.get((KIND, resource_id))
    return found if found and found.status != "Deleting" else None
