"""The operations on endpoints."""

from functools import partial
from typing import Any

from ....configs.sagemaker import Described, translation
from ....configs.sagemaker.fields import Fields
from ....configs.sagemaker.resources import holds_components
from ....handlers.errors import Unavailable
from ...cluster.model_info import salvaged
from ...cluster.state import canary_of
from ...requests.hosting_call import AwsError
from .. import endpoints
from ..records import Key, Record
from ..resources import Resource
from . import components, definitions, fleets, listing, releases, scaling, schedules, stand_ins
from .account import Account, Due, Operations
from .fleets import Fleet, Release, Variant

_RETAINED = {"DesiredInstanceCount", "DesiredWeight"}
_LONGEST_REASON = 1024


def create(account: Account, request: Described) -> Described:
    name = request["EndpointName"]
    account.require(name)
    if (fleet := Fleet(account, name)).exists and fleet.status == "Deleting":
        # Terraform does not wait for a delete to finish, and every client retries a 503.
        raise Unavailable(f"The endpoint {name} is still being deleted. Try again in a moment.")
    if fleet.exists:
        raise account.taken("endpoint", name)
    config = definitions.config_named(account, request["EndpointConfigName"])
    # Validate it now, since a later update may retain it.
    schedules.steps(request.get("DeploymentConfig"), config)
    if fleet.resource:  # This resource was left behind by `rehost remove`.
        account.delete(fleet.resource)
    account.create("endpoint", name, request)
    state = {"deployment": request.get("DeploymentConfig")}
    if holds_components(config):
        fleet.save(state | releases.in_force(config))
    else:
        fleet.save(state | {"release": releases.create(account, name, config)}, status="Creating")
    return {"EndpointArn": fleet.arn}


def update(account: Account, request: Described) -> Described:
    fleet = _in_service(account, request["EndpointName"])
    config = definitions.config_named(account, request["EndpointConfigName"])
    if config["EndpointConfigName"] == stand_ins.config_name(fleet):
        raise AwsError(
            f'Cannot update endpoint "{fleet.arn}" with the currently in use endpoint '
            f'configuration "{account.arn("endpoint-config", config["EndpointConfigName"])}". To '
            "update the endpoint, create a new endpoint configuration."
        )
    if holds_components(config) != fleet.holds_components:
        raise AwsError("An endpoint cannot change between models and inference components.")
    deployment = request.get("DeploymentConfig")
    if request.get("RetainDeploymentConfig"):
        deployment = deployment or fleet.state.deployment
    excluded = {
        e["VariantPropertyType"] for e in request.get("ExcludeRetainedVariantProperties", [])
    }
    retained = _RETAINED - excluded if request.get("RetainAllVariantProperties") else set()
    scaling.require_kept(account, fleet, config)
    kept = {
        "settings": releases.kept_settings(fleet),
        "autoscaling": scaling.of_operator(account, fleet),
    }
    if fleet.holds_components:
        release = components.reconfigure(account, fleet, config)
    else:
        release = releases.update(account, fleet, config, _live(fleet, retained), deployment)
    return _started(account, fleet, release, kept | {"deployment": deployment})


def reweigh(account: Account, request: Described) -> Described:
    fleet = _in_service(account, request["EndpointName"])
    if fleet.holds_components:
        raise AwsError("Its inference components have their own counts, and no weights.")
    known = {each.name: each for each in fleet.variants}
    weights, keys = {name: each.weight for name, each in known.items()}, []
    for wanted in request["DesiredWeightsAndCapacities"]:
        if not (variant := known.get(name := wanted["VariantName"])):
            raise AwsError(f'Could not find variant "{name}". The endpoint has {", ".join(known)}.')
        weights[name] = wanted.get("DesiredWeight", weights[name])
        if (count := wanted.get("DesiredInstanceCount")) is not None:
            keys += scaling.resize(account, fleet, variant, count)
    shares = {name: weights[name] for name, each in known.items() if not each.is_shadow}
    if len(shares) > 1 and not any(shares.values()):
        raise AwsError("Give one of the variants a weight above 0.")
    if fleet.route and weights != {name: each.weight for name, each in known.items()}:
        route = fleet.route.model_dump(exclude_unset=True, by_alias=True)
        for name, variant in route.get("variants", {}).items():
            variant["weight"] = weights[name] if len(shares) > 1 else 1
        for name in weights.keys() - shares.keys():
            route["shadow"]["percent"] = translation.shadow_percent(weights[name], shares.values())
        keys += releases.deploy_routes(account, {fleet.name: route}, fleet.label)
    lone_weight = next(iter(shares.values())) if len(shares) == 1 else None
    return _started(account, fleet, releases.begun(account, keys), {"lone_weight": lone_weight})


def delete(account: Account, request: Described) -> Described:
    fleet = Fleet.find(account, request["EndpointName"])
    if fleet.status == "Deleting":
        return {}
    fleet.require_calm()
    if components.of(account, fleet.name):
        raise AwsError(
            f'Cannot delete endpoint "{fleet.arn}", because it has inference components. Delete '
            "those first."
        )
    for each in fleet.parts:
        if users := _outside_users(account, fleet.name, each):
            user = f"The endpoint {users[0]}" if account.rights.covers(users[0]) else "Another"
            raise AwsError(f"{user} leads to {each.name}. Change or delete that one first.")
    for each in scaling.targets_of(account, fleet.name):
        account.delete(each)
    doomed: list[Key] = [(e.kind, e.name) for e in [*fleet.parts, *_leftovers(account, fleet.name)]]
    fleet.save({"deleted": doomed}, status="Deleting")
    account.remove_records(doomed)
    return {}


def describe(account: Account, request: Described) -> Described:
    fleet = Fleet.find(account, request["EndpointName"])
    release, route = fleet.state.release, fleet.route
    config = fleet.config or stand_ins.config(account, fleet)
    pending = release and release.config
    last = pending or fleet.state.config or (fleet.resource.request if fleet.resource else {})
    sizes = {each["VariantName"]: each for each in config.get("ProductionVariants", [])}
    found = _summary(fleet) | {
        "EndpointConfigName": config.get("EndpointConfigName") or last.get("EndpointConfigName"),
        "FailureReason": fleet.failure and fleet.failure[:_LONGEST_REASON],
        "LastDeploymentConfig": fleet.state.deployment,
        "AsyncInferenceConfig": config.get("AsyncInferenceConfig"),
    }
    if fleet.holds_components:
        found["ProductionVariants"] = [_machines(each) for each in sizes.values()]
    elif found["EndpointStatus"] != "Creating":
        for each in fleet.variants:
            key = "ShadowProductionVariants" if each.is_shadow else "ProductionVariants"
            found.setdefault(key, []).append(
                _variant(account, fleet, each, sizes.get(each.name, {}))
            )
    # Version 3 of the SDK fails on an empty DataCaptureConfig.
    if route and (capture := route.capture):
        found["DataCaptureConfig"] = {
            "EnableCapture": True,
            "CaptureStatus": "Started",
            "CurrentSamplingPercentage": round(capture.percent),
            "DestinationS3Uri": capture.destination,
            "KmsKeyId": capture.kms_key or "",
        }
    if release and pending and found["EndpointStatus"] == "Updating":
        found["PendingDeploymentSummary"] = {
            "EndpointConfigName": pending["EndpointConfigName"],
            "StartTime": release.started_at,
        }
    return account.reply(found)


def list_all(account: Account, request: Described) -> Described:
    own = [Fleet(account, name) for name in fleets.names(account) if account.rights.covers(name)]
    return listing.listed("Endpoint", [_summary(each) for each in own if each.exists], request)


def due(account: Account, resource: Resource) -> Due:
    name, records = resource.name, account.records
    found = [records.get((kind, name)) for kind in ("model", "endpoint")]
    if not resource.status and any(each and each.wanted for each in found):
        return None
    fleet = Fleet(account, name)
    if release := fleet.state.release:
        return releases.due(account, fleet, release)
    if resource.status == "Deleting":
        if any(key in records and records[key].removal != "done" for key in fleet.state.deleted):
            return lambda account: account.remove_records(fleet.state.deleted)
        running = account.seen.remaining
        models = [own for kind, own in fleet.state.deleted if kind == "model"]
        if any({own, canary_of(own)} & running for own in models):
            return None
    elif fleet.exists:
        return None
    return partial(_forget, resource)


def _in_service(account: Account, name: str) -> Fleet:
    fleet = Fleet.find(account, name)
    fleet.require_calm()
    if not (fleet.holds_components or (fleet.parts and fleet.parts[0].serving)):
        raise AwsError(f'Cannot update failed endpoint "{fleet.arn}". Delete it first.')
    return fleet


def _started(account: Account, fleet: Fleet, release: Release, state: dict[str, Any]) -> Described:
    key = account.rights.key
    fleet.save(state | {"release": release}, status="Updating", failure=None, key=key)
    return {"EndpointArn": fleet.arn}


def _live(fleet: Fleet, retained: set[str]) -> dict[str, Described]:
    return {
        each.name: ({"CurrentWeight": each.weight} if "DesiredWeight" in retained else {})
        | (
            {"CurrentInstanceCount": fleet.count(each)}
            if "DesiredInstanceCount" in retained
            else {}
        )
        for each in fleet.variants
    }


def _summary(fleet: Fleet) -> Described:
    return {
        "EndpointName": fleet.name,
        "EndpointArn": fleet.arn,
        "EndpointStatus": fleet.status,
        "CreationTime": fleet.created_at,
        "LastModifiedTime": fleet.modified_at,
    }


def _variant(account: Account, fleet: Fleet, variant: Variant, given: Described) -> Described:
    seen = fleet.revisions(filter(account.rights.covers, variant.models))
    settings = [salvaged(each.entry.get("args", {})) for each in seen]
    count, wanted = fleet.count(variant), settings[0].replicas if settings else None
    images = [{"SpecifiedImage": e.image, "ResolvedImage": e.image} for e in settings if e.image]
    return {
        "VariantName": variant.name,
        "CurrentWeight": variant.weight,
        "DesiredWeight": variant.weight,
        "CurrentInstanceCount": count,
        "DesiredInstanceCount": wanted if isinstance(wanted, int) else count,
        **({"DeployedImages": images} if images else {}),
        **(
            {"CurrentServerlessConfig": given["ServerlessConfig"]}
            if "ServerlessConfig" in given
            else {}
        ),
    }


def _machines(given: Described) -> Described:
    count = given.get("InitialInstanceCount", 1)
    return {
        "VariantName": given["VariantName"],
        "CurrentInstanceCount": count,
        "DesiredInstanceCount": count,
    }


def _outside_users(account: Account, name: str, record: Record) -> list[str]:
    """Return the endpoints that route to `record`, other than endpoint `name` and its parts."""
    return [
        user
        for routes in (endpoints.in_force(account.records), endpoints.coming(account.records))
        for user in endpoints.leading_to(record, routes)
        if not fleets.is_part(user, name)
    ]


def _leftovers(account: Account, name: str) -> list[Record]:
    """Return the records that belong to the endpoint, even if it no longer routes to them."""
    return [
        each
        for each in account.records.values()
        if fleets.is_part(each.name, name)
        and (each.name == name or each.removal or any(one.label for one in each.revisions))
        and not _outside_users(account, name, each)
    ]


def _forget(resource: Resource, account: Account) -> None:
    if resource.status != "Deleting":  # `rehost remove` removed the endpoint but not its parts.
        for record in _leftovers(account, resource.name):
            if record.wanted:
                record.remove()
    for each in [*scaling.targets_of(account, resource.name), resource]:
        account.delete(each)


OPERATIONS = Operations(
    "sagemaker",
    schedules.FIELDS
    | Fields(
        {
            "CreateEndpoint": "EndpointName EndpointConfigName DeploymentConfig Tags",
            "Tags": "Key Value",
            "UpdateEndpoint": """EndpointName EndpointConfigName DeploymentConfig
                RetainDeploymentConfig RetainAllVariantProperties
                ExcludeRetainedVariantProperties""",
            "ExcludeRetainedVariantProperties": "VariantPropertyType",
            "UpdateEndpointWeightsAndCapacities": "EndpointName DesiredWeightsAndCapacities",
            "DesiredWeightsAndCapacities": "VariantName DesiredWeight DesiredInstanceCount",
            "DescribeEndpoint": "EndpointName",
            "DeleteEndpoint": "EndpointName",
            "ListEndpoints": listing.FIELDS,
        },
        refused={"ServerlessUpdateConfig": "Give UpdateEndpoint a config with the new limits."},
    ),
    {
        "CreateEndpoint": create,
        "UpdateEndpoint": update,
        "UpdateEndpointWeightsAndCapacities": reweigh,
        "DescribeEndpoint": describe,
        "DeleteEndpoint": delete,
        "ListEndpoints": list_all,
    },
)
