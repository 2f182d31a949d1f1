"""Models and endpoint configs. They never change, and nothing runs until an endpoint uses them."""

from functools import partial

from ....configs.endpoint import Endpoint
from ....configs.sagemaker import Described, fields
from ....configs.sagemaker.resources import model_of
from ...requests.hosting_call import AwsError
from .. import permissions
from ..resources import ResourceKind
from . import listing, stand_ins, translating
from .account import Account, Operations
from .translating import translated

_NOUNS: dict[ResourceKind, str] = {"model": "Model", "endpoint-config": "EndpointConfig"}


def create_model(account: Account, request: Described) -> Described:
    name = request["ModelName"]
    resource = account.create("model", name, request)
    stand_ins.require_free(account, "model", name)
    if bool(request.get("PrimaryContainer")) == bool(request.get("Containers")):
        raise AwsError("Give either a PrimaryContainer or Containers.")
    _require_distinct(request.get("Containers", []), "ContainerHostname")
    translated(account, name, lambda each: each.model(name))
    return {"ModelArn": resource.arn}


def create_config(account: Account, request: Described) -> Described:
    name = request["EndpointConfigName"]
    resource = account.create("endpoint-config", name, request)
    stand_ins.require_free(account, "endpoint-config", name)
    variants, shadows = request["ProductionVariants"], request.get("ShadowProductionVariants", [])
    _require_distinct(every := [*variants, *shadows], "VariantName")
    if len(shadows) > 1:
        raise AwsError("An endpoint can have one of ShadowProductionVariants.")
    if len(every) > 1 and not all(map(model_of, every)):
        raise AwsError("Give each variant a ModelName, or have only one, for inference components.")
    # Translate the config only to validate it. A route needs a target, so use a placeholder for the
    # inference components that an endpoint may get later.
    targets = {"component": "component"}
    made = translated(account, name, lambda each: each.endpoint(resource.request, {}, targets))
    for route in made.endpoints.values():
        prefixes = account.context().allow_sources
        permissions.require_allowed_endpoint(Endpoint.parse(route), None, prefixes)
    return {"EndpointConfigArn": resource.arn}


def config_named(account: Account, name: str) -> Described:
    if ("endpoint-config", name) not in account.resources and (
        found := stand_ins.find_config(account, name)
    ):
        return found
    resource = account.get("endpoint-config", name)
    return resource.request | {"CreationTime": resource.created_at}


def describe_config(account: Account, request: Described) -> Described:
    name = request["EndpointConfigName"]
    found = config_named(account, name)
    for key in ("ProductionVariants", "ShadowProductionVariants"):
        if key in found:
            found[key] = [{"InitialVariantWeight": 1.0} | each for each in found[key]]
    arn = account.arn("endpoint-config", name)
    return account.reply({"EnableNetworkIsolation": False, **found, "EndpointConfigArn": arn})


def describe_model(account: Account, request: Described) -> Described:
    name = request["ModelName"]
    if ("model", name) not in account.resources and (stood_for := stand_ins.find(account, name)):
        found = stand_ins.model(account, stood_for, partial(stand_ins.container, account))
        created_at = stood_for[1].created_at
    else:
        resource = account.get("model", name)
        found, created_at = dict(resource.request), resource.created_at
    # Terraform replaces a model whose description lacks this default.
    mode = {"Mode": "SingleModel"}
    if "PrimaryContainer" in found:
        found["PrimaryContainer"] = mode | found["PrimaryContainer"]
    if "Containers" in found:
        found["Containers"] = [mode | each for each in found["Containers"]]
    found |= {"ModelName": name, "ModelArn": account.arn("model", name), "CreationTime": created_at}
    found.setdefault("EnableNetworkIsolation", False)
    return account.reply(found)


def _delete(kind: ResourceKind, account: Account, request: Described) -> Described:
    """Delete a model or an endpoint config, even if it is in use: the SDK deletes a config first.

    Deleting a stand-in does nothing, since it exists for as long as its revision does.
    """
    name = request[f"{_NOUNS[kind]}Name"]
    if (kind, name) in account.resources or not stand_ins.find(account, name):
        account.delete(account.get(kind, name))
    return {}


def _list(kind: ResourceKind, account: Account, request: Described) -> Described:
    noun = _NOUNS[kind]
    summaries = [
        {f"{noun}Name": each.name, f"{noun}Arn": each.arn, "CreationTime": each.created_at}
        for each in account.all(kind)
        if account.rights.covers(each.name)
    ]
    return listing.listed(noun, summaries, request)


def _require_distinct(shapes: list[Described], key: str) -> None:
    names = [each[key] for each in shapes if key in each]
    if len(set(names)) < len(names):
        raise AwsError(f"Each {key} must differ from the others.")


_READ = fields.RESOURCES.honoured
OPERATIONS = Operations(
    "sagemaker",
    translating.FIELDS
    | fields.Fields(
        {
            "CreateModel": f"ModelName Tags {_READ['Model']}",
            "DescribeModel": "ModelName",
            "DeleteModel": "ModelName",
            "ListModels": listing.FIELDS,
            "CreateEndpointConfig": f"EndpointConfigName Tags {_READ['EndpointConfig']}",
            "DescribeEndpointConfig": "EndpointConfigName",
            "DeleteEndpointConfig": "EndpointConfigName",
            "ListEndpointConfigs": listing.FIELDS,
        },
        echoed="CreateEndpointConfig.KmsKeyId",  # This key only encrypts the instances' disks.
    ),
    {
        "CreateModel": create_model,
        "DescribeModel": describe_model,
        "DeleteModel": partial(_delete, "model"),
        "ListModels": partial(_list, "model"),
        "CreateEndpointConfig": create_config,
        "DescribeEndpointConfig": describe_config,
        "DeleteEndpointConfig": partial(_delete, "endpoint-config"),
        "ListEndpointConfigs": partial(_list, "endpoint-config"),
    },
)
