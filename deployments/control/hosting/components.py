"""Inference components: separate models behind one endpoint, which callers choose by name."""

from functools import partial
from typing import Any

from ....configs.endpoint import Endpoint
from ....configs.sagemaker import Described, translation
from ....configs.sagemaker.fields import RESOURCES, Fields
from ...requests.author import Author
from ...requests.hosting_call import AwsError
from ...requests.rights import Rights
from ..records import Key, Record
from ..resources import Resource
from . import listing, releases, translating
from .account import Account, Due, Operations
from .fleets import Fleet, Release
from .translating import translated

_KIND = "inference-component"


def of(account: Account, endpoint: str) -> list[Resource]:
    return [each for each in account.all(_KIND) if each.request["EndpointName"] == endpoint]


def create(account: Account, request: Described) -> Described:
    name = request["InferenceComponentName"]
    resource = account.create(_KIND, name, request, status="Creating")
    fleet = Fleet.find(account, request["EndpointName"])
    if not (fleet.holds_components and (config := fleet.state.config)):
        raise AwsError(f"{fleet.name} serves models. Use a config whose variant has no ModelName.")
    if fleet.status != "InService":
        raise AwsError(f'Cannot update in-progress endpoint "{fleet.arn}".')
    variant = config["ProductionVariants"][0]["VariantName"]
    if request.get("VariantName", variant) != variant:
        raise AwsError(f'Could not find variant "{request["VariantName"]}". Use {variant}.')
    if name == variant:
        raise AwsError("An inference component cannot have the name of its variant.")
    if ("Specification" in request) == ("Specifications" in request):
        raise AwsError("Give either a Specification or Specifications.")
    for each in request.get("Specifications") or [request["Specification"]]:
        if each.get("ModelName") and each.get("Container", {}).get("Image"):
            raise AwsError("Give either a ModelName or a Container's Image.")
    described = _described(resource.request)
    made = translated(account, fleet.name, lambda each: each.component(config, described))
    awaited = releases.begun(account, releases.deploy(account, made)).awaited
    account.update(resource, state={"awaited": awaited, "variant": variant})
    return {"InferenceComponentArn": resource.arn}


def describe(account: Account, request: Described) -> Described:
    resource = _get(account, request)
    found = _described(resource.request) | _summary(account, resource)
    models = [name for kind, name in _keys(resource) if kind == "model"]
    found["RuntimeConfig"] |= {"CurrentCopyCount": account.seen.replica_count(models)}
    found["FailureReason"] = resource.failure
    return account.reply(found)


def delete(account: Account, request: Described) -> Described:
    resource = _get(account, request)
    if resource.status == "Creating":
        raise AwsError(f'Cannot update in-progress inference component "{resource.arn}".')
    account.update(resource, status="Deleting", key=account.rights.key)
    return {}


def list_all(account: Account, request: Described) -> Described:
    covers = account.rights.covers
    own = [e for e in account.all(_KIND) if covers(e.name) and covers(e.request["EndpointName"])]
    return listing.listed("InferenceComponent", [_summary(account, each) for each in own], request)


def reconfigure(account: Account, fleet: Fleet, config: Described) -> Release:
    """Apply a new endpoint config. Only the route changes, since its instances have no effect."""
    if any(each.status in ("Creating", "Deleting") for each in of(account, fleet.name)):
        raise AwsError(f'Cannot update in-progress endpoint "{fleet.arn}".')
    before = fleet.state.config or config
    variant = before["ProductionVariants"][0]["VariantName"]
    if config["ProductionVariants"][0]["VariantName"] != variant:
        raise AwsError(f"Keep the variant {variant}, which inference components name.")
    routes = _routes(account, fleet, config)
    if routes and ("AsyncInferenceConfig" in config) != ("AsyncInferenceConfig" in before):
        raise AwsError("Delete the components before you add or remove AsyncInferenceConfig.")
    return releases.begun(account, releases.deploy_routes(account, routes), config=config)


def due(account: Account, resource: Resource) -> Due:
    if resource.status == "Failed":
        return None
    if resource.status == "InService":
        keys: list[Key] = [*_keys(resource), ("endpoint", resource.request["EndpointName"])]
        is_whole = all(key in account.records and account.records[key].serving for key in keys)
        return None if is_whole else partial(_fail, resource, "Another change has removed it.")
    fleet, records = Fleet(account, resource.request["EndpointName"]), account.records
    if resource.status == "Creating":
        revisions = [releases.revision_of(records, *each) for each in resource.state["awaited"]]
        if cause := releases.why_failed(revisions):
            return partial(_fail, resource, cause)
        if any(each and each.outcome != "released" for each in revisions):
            return None
    routes = _routes(account, fleet, fleet.state.config or {})
    if any(each.changing for each in _route_records(account, fleet)):
        return None
    in_force = {
        each.name: account.routes[each.name]
        for each in _route_records(account, fleet)
        if each.serving
    }
    if {name: Endpoint.parse(each) for name, each in routes.items()} != in_force:
        return partial(_reroute, resource, routes)
    if resource.status == "Creating":
        return partial(_set_in_service, resource)
    if any(key in records and records[key].removal != "done" for key in _keys(resource)):
        return lambda account: account.remove_records(_keys(resource))
    running = account.seen.remaining
    is_running = any(name in running for _, name in _keys(resource))
    return None if is_running else lambda account: account.delete(resource)


def _get(account: Account, request: Described) -> Resource:
    resource = account.get(_KIND, request["InferenceComponentName"])
    if not account.rights.covers(resource.request["EndpointName"]):
        raise account.missing(_KIND, resource.name)
    return resource


def _keys(resource: Resource) -> list[Key]:
    return [(kind, name) for kind, name, _ in resource.state["awaited"]]


def _routes(account: Account, fleet: Fleet, config: Described) -> dict[str, dict[str, Any]]:
    """Build the routes to the components that have loaded.

    With no components there are no routes.
    """
    targets = {}
    for each in of(account, fleet.name):
        records = [account.records.get(key) for key in _keys(each)]
        if each.status in ("Creating", "InService") and all(r and r.serving for r in records):
            targets[each.name] = translation.component_name(fleet.name, each.name)
    if not targets:
        return {}
    return translated(
        account, fleet.name, lambda each: each.endpoint(config, {}, targets)
    ).endpoints


def _route_records(account: Account, fleet: Fleet) -> list[Record]:
    variant = (fleet.state.config or {})["ProductionVariants"][0]["VariantName"]
    found = [account.records.get(("endpoint", n)) for n in (fleet.name, f"{fleet.name}.{variant}")]
    return [each for each in found if each]


def _reroute(resource: Resource, routes: dict[str, dict[str, Any]], account: Account) -> None:
    verb = "Create" if resource.status == "Creating" else "Delete"
    author = Author(f"{verb}InferenceComponent", Rights(resource.key))
    for name, route in routes.items():
        if Endpoint.parse(route) != account.routes.get(name):
            # Switch the route at once, since another component may be unable to start.
            releases.switch(account, name, route, author)
    for each in _route_records(account, Fleet(account, resource.request["EndpointName"])):
        if each.name not in routes:
            each.remove()


def _set_in_service(resource: Resource, account: Account) -> None:
    account.update(resource, status="InService")


def _fail(resource: Resource, cause: str, account: Account) -> None:
    for key in _keys(resource):
        if (record := account.records.get(key)) and record.wanted:
            record.remove()
    account.update(resource, status="Failed", failure=cause)


def _summary(account: Account, resource: Resource) -> Described:
    endpoint = resource.request["EndpointName"]
    return {
        "InferenceComponentName": resource.name,
        "InferenceComponentArn": resource.arn,
        "InferenceComponentStatus": resource.status,
        "EndpointName": endpoint,
        "EndpointArn": account.arn("endpoint", endpoint),
        "VariantName": resource.state["variant"],
        "CreationTime": resource.created_at,
        "LastModifiedTime": resource.modified_at,
    }


def _described(request: Described) -> Described:
    """Convert a create request to the shape of a description.

    The two use different fields for the image and for the number of copies.
    """

    def specification(given: Described) -> Described:
        if not (container := dict(given.get("Container", {}))):
            return given
        if image := container.pop("Image", None):
            container["DeployedImage"] = {"SpecifiedImage": image}
        return given | {"Container": container}

    count = request.get("RuntimeConfig", {}).get("CopyCount", 1)
    found = request | {"RuntimeConfig": {"DesiredCopyCount": count}}
    if "Specification" in request:
        return found | {"Specification": specification(request["Specification"])}
    return found | {"Specifications": list(map(specification, request["Specifications"]))}


OPERATIONS = Operations(
    "sagemaker",
    translating.FIELDS
    | Fields(
        {
            "CreateInferenceComponent": """InferenceComponentName EndpointName VariantName Tags
                Specification Specifications RuntimeConfig""",
            "Specifications": RESOURCES.honoured["Specification"],
            "DescribeInferenceComponent": "InferenceComponentName",
            "DeleteInferenceComponent": "InferenceComponentName",
            "ListInferenceComponents": f"{listing.FIELDS} EndpointNameEquals VariantNameEquals",
        }
    ),
    {
        "CreateInferenceComponent": create,
        "DescribeInferenceComponent": describe,
        "DeleteInferenceComponent": delete,
        "ListInferenceComponents": list_all,
    },
)
