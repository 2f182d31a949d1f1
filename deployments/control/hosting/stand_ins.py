"""Describes a revision that was not made through this API as a model and an endpoint config.

These stand-ins let the SDKs read an endpoint of the Serve config, and derive a new config from it.
"""

import hashlib
import re
from collections.abc import Callable

from ....configs import ModelArgs
from ....configs.endpoint import Async, Capture, is_model
from ....configs.model import Hidden
from ....configs.sagemaker import Described
from ...cluster.model_info import salvaged
from ...requests.hosting_call import AwsError
from .. import endpoints
from ..records import Record, Revision
from ..resources import ResourceKind
from .account import Account
from .fleets import Fleet, Variant

_WORDS = {"model": "revision", "endpoint": "route"}
_NAME = re.compile(r"(.+)-(revision|route)-(\d{1,9})", re.ASCII)
_LONGEST_STEM = 44  # A name of SageMaker's has up to 63 characters.
_INSTANCE_TYPES = {False: "ml.m5.large", True: "ml.g5.xlarge"}  # by whether it has a GPU

Found = tuple[Record, Revision]


def name_of(record: Record, revision: Revision) -> str:
    return f"{_stem(record.name)}-{_WORDS[record.kind]}-{revision.number}"


def find(account: Account, name: str) -> Found | None:
    """Find the revision that a stand-in's name refers to, among those that the caller may see."""
    if not (parts := _NAME.fullmatch(name)):
        return None
    for (kind, own), record in account.records.items():
        is_meant = _WORDS[kind] == parts[2] and _stem(own) == parts[1]
        if is_meant and account.rights.covers(own) and (revision := record.numbered(int(parts[3]))):
            return record, revision
    return None


def require_free(account: Account, kind: ResourceKind, name: str) -> None:
    """Refuse a resource name that would hide a stand-in, including a future one of another key."""
    if find(account, name):
        raise account.taken(kind, name)
    if parts := _NAME.fullmatch(name):
        account.require(parts[1])


def config_name(fleet: Fleet) -> str | None:
    if fleet.holds_components:
        return (fleet.state.config or {})["EndpointConfigName"]
    if not (subject := fleet.subject):
        return None
    return fleet.label or name_of(subject, subject.serving or subject.revisions[-1])


def find_config(account: Account, name: str) -> Described | None:
    """Return the stand-in config of this name, but only if it is an endpoint's current config."""
    if not (found := find(account, name)):
        return None
    for each in (found[0].name.partition(".")[0], found[0].name):
        if (fleet := Fleet(account, each)).exists and config_name(fleet) == name:
            return config(account, fleet) | {"CreationTime": found[1].created_at}
    return None


def config(account: Account, fleet: Fleet) -> Described:
    def variant(each: Variant) -> Described:
        member = account.rights.covers(each.member[1]) and account.records.get(each.member)
        has_gpu = any(_args(one).gpus_per_replica for one in fleet.revisions(each.models))
        return {
            "VariantName": each.name,
            "InitialInstanceCount": max(fleet.count(each), 1),
            "InstanceType": _INSTANCE_TYPES[has_gpu],
            "InitialVariantWeight": each.weight,
        } | (
            {"ModelName": name_of(member, member.serving or member.revisions[-1])} if member else {}
        )

    route = fleet.route
    found = {
        "EndpointConfigName": config_name(fleet),
        "ProductionVariants": [variant(each) for each in fleet.variants if not each.is_shadow],
        "ShadowProductionVariants": [variant(each) for each in fleet.variants if each.is_shadow],
        "DataCaptureConfig": route and route.capture and _capture(route.capture),
        "AsyncInferenceConfig": route and route.asynchronous and _async(route.asynchronous),
    }
    return {key: value for key, value in found.items() if value}


def model(account: Account, found: Found, container_of: Callable[[Found], Described]) -> Described:
    record, revision = found
    if record.kind == "model":
        return {"PrimaryContainer": container_of(found)}
    route = endpoints.route_of(revision)
    members = route.targets or {str(n): each for n, each in enumerate(route.answering, 1)}
    containers = []
    for label, name in members.items():
        member = account.records.get(("model", name))
        is_plain = is_model(name, record.name, account.routes) and not route.variants
        if not (is_plain and member and member.serving):
            raise AwsError(
                f"No model of SageMaker's can say how {record.name} routes to {name}. Change it "
                "with `rehost deploy FILE`."
            )
        account.require(name)
        containers.append(container_of((member, member.serving)) | {"ContainerHostname": label})
    mode = "Direct" if route.targets else "Serial"
    return {"Containers": containers, "InferenceExecutionConfig": {"Mode": mode}}


def container(account: Account, found: Found) -> Described:
    """Describe a revision as a container.

    Variables that are read from the node, or that are among the operator's defaults, are masked.
    """
    args, defaults = _args(found[1]), account.default_args.get("env", {})
    values = {k: v.hidden if isinstance(v, Hidden) else v for k, v in args.env.items()}
    env = {k: v if isinstance(v, str) and k not in defaults else "***" for k, v in values.items()}
    return {
        "ModelDataUrl": args.source,
        "Mode": "MultiModel" if args.multi_model else "SingleModel",
        "Environment": env,
    } | ({"Image": args.image} if args.image else {})


def _args(revision: Revision) -> ModelArgs:
    return salvaged(revision.entry.get("args", {}))


def _stem(name: str) -> str:
    stem = re.sub(r"[^a-zA-Z0-9-]", "-", name).strip("-")
    if stem == name and len(stem) <= _LONGEST_STEM:
        return stem
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return f"{stem[: _LONGEST_STEM - 7]}-{digest}".lstrip("-")


def _capture(capture: Capture) -> Described:
    modes = {"Input": capture.input, "Output": capture.output}
    kinds = {"CsvContentTypes": capture.csv_types, "JsonContentTypes": capture.json_types}
    return {
        "EnableCapture": True,
        "InitialSamplingPercentage": round(capture.percent),
        "DestinationS3Uri": capture.destination,
        "CaptureOptions": [{"CaptureMode": mode} for mode, is_on in modes.items() if is_on],
        "CaptureContentTypeHeader": {key: value for key, value in kinds.items() if value},
    } | ({"KmsKeyId": capture.kms_key} if capture.kms_key else {})


def _async(later: Async) -> Described:
    output = {
        "S3OutputPath": later.output,
        "S3FailurePath": later.failure,
        "KmsKeyId": later.kms_key,
    }
    client = {"MaxConcurrentInvocationsPerInstance": later.max_concurrency}
    return {"OutputConfig": {key: value for key, value in output.items() if value}} | (
        {"ClientConfig": client} if later.max_concurrency else {}
    )
