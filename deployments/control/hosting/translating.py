"""Has `rehost import`'s translation read this server's own resources, and judges what it makes."""

from collections.abc import Callable, Mapping
from typing import Any

from ....configs import ConfigError, ModelArgs
from ....configs.endpoint import Endpoint
from ....configs.imported import Imported
from ....configs.sagemaker import Described, Unreadable, fields
from ....configs.sagemaker.translation import Bounds, Policies, Translation
from ....handlers.planning import variables
from ...cluster.model_info import salvaged
from ...requests.hosting_call import AwsError
from .. import permissions
from ..records import Revision
from . import stand_ins
from .account import Account

# The shapes that `import` reads, as a request has them.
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

# These settings say what a model is, and so a new model inherits none. It keeps the others.
_OF_THE_MODEL = [
    "source",
    "contract",
    "script",
    "image",
    "app",
    "command",
    "multi_model",
    "api",
    "cortex",
    "env",
    "requirements",
    "python",
    "raw_body",
    "envelope",
    "gpus",
    "replicas",
]
_REVISION = "revision:"  # begins the address of a stand-in, which no caller may send


class _Resources:
    def __init__(self, account: Account) -> None:
        self._account = account
        self.revisions: dict[str, Revision] = {}  # those that stand-ins stand for, by address

    def describe(self, kind: str, name: str) -> Described:
        account = self._account
        if ("model", name) not in account.resources and (found := stand_ins.find(account, name)):
            return stand_ins.model(account, found, self._reference)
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
) -> Imported:
    """Raises unless all of it is supported and allowed. `earlier` is what a lone model replaces."""
    resources = _Resources(account)
    try:
        made = translate(Translation(resources, scaling[0], name, prefix, scaling[1]))
    except Unreadable as error:
        raise AwsError(str(error)) from None
    if refusals := [*made.unsupported, *made.needs]:
        raise AwsError(f"rehost cannot run {name}. {' '.join(refusals)}")
    context = account.context()
    try:
        for own, args in made.models.items():
            stood_for = resources.revisions.get(args["source"])
            made.models[own] = args = _completed(args, stood_for, earlier, account.default_args)
            known = [salvaged(each.entry.get("args", {})) for each in (earlier, stood_for) if each]
            permissions.require_allowed_model(
                ModelArgs.parse(args).anchored(context.folder),
                [context.default_args, *(each.anchored(context.folder) for each in known)],
                context.allow_sources,
            )
        for route in made.endpoints.values():
            if route.get("targets") != {}:  # No inference component has been created yet.
                Endpoint.parse(route)
    except ConfigError as error:
        raise AwsError(f"rehost cannot run {name}: {error}") from None
    return made


def _completed(
    args: dict[str, Any],
    stood_for: Revision | None,
    earlier: Revision | None,
    defaults: Mapping[str, Any],
) -> dict[str, Any]:
    if stood_for:
        whole = {k: v for k, v in stood_for.entry.get("args", {}).items() if k != "replicas"}
        # A stand-in's instance type says only whether it has a GPU.
        has_gpu = bool(salvaged(whole).gpus_per_replica)
        gpus = whole.get("gpus") if has_gpu == bool(args.get("gpus")) else args.get("gpus", 0)
        changed = args | {"source": whole["source"], "gpus": gpus}
        return whole | {key: value for key, value in changed.items() if value is not None}
    before = earlier.entry.get("args", {}) if earlier else {}
    kept = {key: value for key, value in before.items() if key not in _OF_THE_MODEL}
    env = {"env": variables.hidden(args["env"])} if "env" in args else {}
    return ModelArgs.parse(kept | args | env).with_defaults(defaults).model_dump(exclude_unset=True)
