"""The operations on transform jobs. `transform_runs.py` runs them."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from ....configs import Address, ConfigError, ModelArgs, transform
from ....configs.sagemaker import Described, instances, model_id
from ....configs.sagemaker.fields import Fields
from ....configs.transform import Transform
from ....handlers.errors import Forbidden
from ...jobs.transform import stages
from ...jobs.transform.processing import Processing
from ...requests.hosting_call import AwsError
from .. import documents, permissions
from ..resources import Resource
from . import listing
from .account import Account, Operations
from .translating import translated

KIND = "transform-job"
UNFINISHED = ("InProgress", "Stopping")
MAX_UNFINISHED = 100

Stage = tuple[dict[str, Any], str | None]  # a model's `args`, and its source's version if fixed


class State(BaseModel):
    """The `state` of a job's resource."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    stages: list[Stage] = []  # copies, since callers may delete the model
    started_at: float | None = None
    ended_at: float | None = None


def log_file(job: Resource) -> str:
    """Return the name of a job's log file.

    It includes the creation time, since the name of a deleted job may be reused.
    """
    return f"rehost-transform-{job.name}-{job.created_at * 1000:.0f}.txt"


def settings_of(request: Described) -> Transform:
    try:
        given, _ = transform.from_request(request)
        settings = Transform.parse({k: v for k, v in given.items() if k not in ("model", "env")})
        Processing(settings)
    except ConfigError as error:
        raise AwsError(transform.in_request_terms(str(error))) from None
    return settings


def create(account: Account, request: Described) -> Described:
    name = request["TransformJobName"]
    account.require(name)
    if (KIND, name) in account.resources:
        raise AwsError(
            "Job name must be unique within an AWS account and region, and a job with this name "
            f"already exists ({account.arn(KIND, name)})",
            "ResourceInUse",
        )
    if sum(each.status in UNFINISHED for each in account.all(KIND)) >= MAX_UNFINISHED:
        raise AwsError(
            f"{MAX_UNFINISHED} transform jobs are in progress. Wait for one to end, or stop one.",
            "ResourceLimitExceeded",
        )
    _require_allowed(settings_of(request), account.context().allow_sources)
    state = State(stages=_stages(account, request))
    given = [{"env": request.get("Environment", {})}, *(args for args, _ in state.stages)]
    is_secret = any(documents.take_private({"args": each}) for each in copy.deepcopy(given))
    stored = state.model_dump(mode="json")
    job = account.create(
        KIND, name, request, status="InProgress", state=stored, is_secret=is_secret
    )
    return {"TransformJobArn": job.arn}


def describe(account: Account, request: Described) -> Described:
    job = _get(account, request["TransformJobName"])
    found = job.request | _summary(job) | {"TransformStartTime": job.state.get("started_at")}
    return account.reply(found)


def stop(account: Account, request: Described) -> Described:
    job = _get(account, request["TransformJobName"])
    if job.status not in UNFINISHED:  # The SDK takes this kind of error for "already stopped".
        raise AwsError(
            f"The request was rejected because the transform job is in status {job.status}."
        )
    account.update(job, status="Stopping", key=account.rights.key)
    return {}


def list_all(account: Account, request: Described) -> Described:
    own = [_summary(each) for each in account.all(KIND) if account.rights.covers(each.name)]
    page = listing.listed("TransformJob", own, request)
    return {"TransformJobSummaries": page.pop("TransformJobs"), **page}


def _get(account: Account, name: str) -> Resource:
    account.require(name)
    if not (job := account.resources.get((KIND, name))):
        account.require_whole()
        raise AwsError(f"Could not find requested job with name: {name}")
    return job


def _summary(job: Resource) -> Described:
    found = {
        "TransformJobName": job.name,
        "TransformJobArn": job.arn,
        "TransformJobStatus": job.status,
        "FailureReason": job.failure,
        "CreationTime": job.created_at,
        "LastModifiedTime": job.modified_at,
        "TransformEndTime": job.state.get("ended_at"),
    }
    return {key: value for key, value in found.items() if value is not None}


def _require_allowed(settings: Transform, prefixes: Sequence[str]) -> None:
    for address in (settings.input, settings.output):
        if not Address(address).is_s3:
            raise AwsError(f"Write {address!r} as s3://BUCKET/KEY.")
        permissions.allowed_source(address, prefixes)
    if settings.data_type == "S3Prefix" and Address(settings.input).key:
        try:
            permissions.allowed_source(f"{settings.input}-other", prefixes)
        except Forbidden:
            raise Forbidden(
                f"Keys outside the ingress's allow_sources may begin with {settings.input!r} too. "
                "End S3Uri with a slash."
            ) from None


def _stages(account: Account, request: Described) -> list[Stage]:
    name, kind = request["ModelName"], request["TransformResources"]["InstanceType"]
    if instances.has_other_chips(kind):
        raise AwsError(f"rehost cannot use the chips of {kind}. Choose another InstanceType.")
    made = translated(account, name, lambda each: each.model(name, kind))
    if any("targets" in route for route in made.endpoints.values()):
        raise AwsError(f"{name} has the Mode Direct, and a job cannot choose among containers.")
    if any(_has_runtime_env(each.entry) for each in made.stood_for.values()):
        raise AwsError(f"{name} has a runtime_env, which a job lacks. Create a new model.")
    context, env = account.context(), request.get("Environment", {})
    for variable in sorted(env.keys() & set(model_id.VARIABLES)):
        raise AwsError(f"{variable} says which model runs. Set it in a model's Environment.")
    found = []
    for own, given in made.models.items():
        version = made.stood_for[own].version if own in made.stood_for else None
        try:
            model = ModelArgs.parse(given).anchored(context.folder)
            args = ModelArgs.parse(stages.with_variables(given, env)).anchored(context.folder)
        except ConfigError as error:
            raise AwsError(f"rehost cannot run {name}: {error}") from None
        if args.multi_model:
            raise AwsError(f"{name} has the Mode MultiModel. Create a model of one archive.")
        permissions.require_allowed_model(args, [model], context.allow_sources)
        found.append((model.model_dump(mode="json", exclude_unset=True), version))
    return found


def _has_runtime_env(entry: Mapping[str, Any]) -> bool:
    actors = [each.get("ray_actor_options") or {} for each in entry.get("deployments") or []]
    return any(each.get("runtime_env") for each in [entry, *actors])


OPERATIONS = Operations(
    "sagemaker",
    transform.FIELDS
    | Fields(
        {
            "CreateTransformJob": """TransformJobName TransformResources MaxConcurrentTransforms
                Tags""",
            "TransformResources": "InstanceType InstanceCount",
            "Tags": "Key Value",
            "DescribeTransformJob": "TransformJobName",
            "StopTransformJob": "TransformJobName",
            "ListTransformJobs": listing.FIELDS,
        },
        echoed="VolumeKmsKeyId TransformAmiVersion",  # These only configure the instances.
    ),
    {
        "CreateTransformJob": create,
        "DescribeTransformJob": describe,
        "StopTransformJob": stop,
        "ListTransformJobs": list_all,
    },
)
