"""Runs `rehost import`'s translation on this server's own resources, and validates the result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ....configs import ConfigError, ModelArgs
from ....configs.endpoint import Endpoint
from ....configs.imported import Imported
from ....configs.sagemaker import Described, Unreadable, fields
from ....configs.sagemaker.capacity import Bounds, Policies
from ....configs.sagemaker.translation import Translation
from ....handlers.planning import variables
from ...cluster.model_info import salvaged
from ...requests.hosting_call import AwsError
from .. import permissions
from ..records import Revision
from . import stand_ins
from .account import Account

# The fields that `rehost import` reads, adjusted to the shapes of requests.
FIELDS = fields.RESOURCES | fields.Fields(
    {"Tags": "Key Value", "Container": "Image", "RuntimeConfig": "CopyCount"},
    echoed="VpcConfig",
    refused={
        "EnableNetworkIsolation": "A model has the network of its node, so set it to false.",
        "NotificationConfig": "No notice is sent to SNS. Remove it, and use S3's events.",
        "ModelPackageName": "There is no model registry here. Give the package's containers.",
        "InferenceSpecificationName": "There is no model registry here.",
        "BaseInferenceComponentName": "Merge the adapter into its base model.",
        "AcceleratorType": "Elastic Inference does not exist here. Choose a GPU instance type.",
        **dict.fromkeys(
            ["ManifestS3Uri", "ManifestEtag"], "Give the model's files as an S3Prefix."
        ),
        "ETag": "Remove it. Each revision records the version that it loaded.",
    },
)

_REVISION = "revision:"  # the prefix of a stand-in's address, which no caller may send


@dataclass(frozen=True)
class Translated:
    models: dict[str, dict[str, Any]]  # each model's `args`, by name
    endpoints: dict[str, dict[str, Any]]
    stood_for: dict[str, Revision]  # the revision behind each model that came from a stand-in


class _Resources:
    def __init__(self, account: Account) -> None:
        self._account = account
        self.revisions: dict[str, Revision] = {}  # the revision behind each stand-in, by address
        # The addresses of stand-ins that are containers of a larger model.
        self.stages: set[str] = set()

    def describe(self, kind: str, name: str) -> Described:
        account = self._account
        if ("model", name) not in account.resources and (found := stand_ins.find(account, name)):
            model = stand_ins.model(account, found, self._reference)
            self.stages.update(each["ModelDataUrl"] for each in model.get("Containers", []))
            return model
        return account.get("model", name).request

    def components(self, endpoint: str) -> list[Described]:
        return []

    def etag(self, address: str) -> str | None:
        return None

    def _reference(self, found: stand_ins.Found) -> Described:
        record, revision = found
        if revision.lacks_secrets:
            raise AwsError(f"The store did not keep {record.name}'s variables. Create a new model.")
        self.revisions[address := _REVISION + revision.id] = revision
        return {"ModelDataUrl": address}


def translated(
    account: Account,
    name: str,
    translate: Callable[[Translation], Imported],
    prefix: str | None = None,
    scaling: tuple[Bounds, Policies] = ({}, {}),
    earlier: Revision | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Translated:
    """Translate a resource.

    Raises unless everything in it is supported and allowed. When an endpoint's only model is
    replaced, `earlier` is its revision, and `settings` are the settings to preserve from it.
    """
    resources = _Resources(account)
    try:
        made = translate(Translation(resources, scaling[0], name, prefix, scaling[1]))
    except Unreadable as error:
        raise AwsError(str(error)) from None
    if refusals := [*made.unsupported, *made.needs]:
        raise AwsError(f"rehost cannot run {name}. {' '.join(refusals)}")
    context, models, stood_for = account.context(), {}, {}
    try:
        for own, args in made.models.items():
            if revision := resources.revisions.get(source := args["source"]):
                stood_for[own] = revision
                models[own] = _of_stand_in(args, revision, source in resources.stages)
            else:
                models[own] = _completed({**(settings or {}), **args}, account.default_args)
            known = [salvaged(each.entry.get("args", {})) for each in (earlier, revision) if each]
            permissions.require_allowed_model(
                ModelArgs.parse(models[own]).anchored(context.folder),
                [context.default_args, *(each.anchored(context.folder) for each in known)],
                context.allow_sources,
            )
        for route in made.endpoints.values():
            Endpoint.parse(route)
    except ConfigError as error:
        raise AwsError(f"rehost cannot run {name}: {error}") from None
    return Translated(models, made.endpoints, stood_for)


def _of_stand_in(args: dict[str, Any], revision: Revision, is_stage: bool) -> dict[str, Any]:
    """Return the revision's own settings, with the replicas and GPUs of the endpoint config."""
    own = {key: value for key, value in revision.entry["args"].items() if key != "replicas"}
    given = {key: value for key, value in args.items() if key not in ("source", "gpus")}
    # A stand-in's instance type says only whether it has a GPU, and not which stage has it.
    keeps_gpus = is_stage or bool(salvaged(own).gpus_per_replica) == bool(args.get("gpus"))
    return own | given | ({} if keeps_gpus else {"gpus": args.get("gpus", 0)})


def _completed(args: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    env = {"env": variables.hidden(args["env"])} if "env" in args else {}
    return ModelArgs.parse(args | env).with_defaults(defaults).model_dump(exclude_unset=True)
