"""Maps SageMaker's log groups to models and jobs. The ingress reads the logs themselves."""

import re

from ....configs.endpoint import DEFAULT_VARIANT
from ....configs.sagemaker import Described
from ...requests.hosting_call import AwsError
from ...requests.log_sources import JOBS_GROUP, JobSource, ModelSource, Source
from . import transforms
from .account import Account
from .fleets import Fleet, is_part

_GROUP = re.compile(r"/aws/sagemaker/(Endpoints|InferenceComponents)/([^/]+)")
_MAX_STREAMS = 50  # per job; version 2 of the SDK loops forever on a listing with a second page


def sources(account: Account, group: str, prefix: str, started: list[str]) -> list[Source]:
    """Return the sources of a log group that the caller's key may read.

    They may have streams that do not begin with `prefix`. `started` lists the models of which Ray
    remembers a replica.
    """
    account.rights.require("read")
    if group == JOBS_GROUP:
        return _of_jobs(account, prefix)
    if not (found := _GROUP.fullmatch(group)):
        raise AwsError(
            "The specified log group does not exist. rehost has /aws/sagemaker/Endpoints/NAME, "
            f"/aws/sagemaker/InferenceComponents/NAME and {JOBS_GROUP}.",
            "ResourceNotFoundException",
        )
    account.require(name := found[2])
    is_endpoint = found[1] == "Endpoints"
    models = _of_endpoint(account, name, started) if is_endpoint else _of_component(account, name)
    return [each for each in models if account.rights.covers(each.model)]


def _of_jobs(account: Account, prefix: str) -> list[Source]:
    """Return one stream per instance, as the SDKs expect. The first stream has all of the lines."""
    name, slash, _ = prefix.partition("/")
    if slash:
        account.require(name)
    found: list[Source] = []
    for job in account.all(transforms.KIND):
        is_meant = job.name == name if slash else job.name.startswith(name)
        if is_meant and account.rights.covers(job.name):
            count = min(job.request["TransformResources"]["InstanceCount"], _MAX_STREAMS)
            files = [transforms.log_file(job), *[None] * (count - 1)]
            found += [
                JobSource(f"{job.name}/instance-{number}", file, int(job.created_at * 1000))
                for number, file in enumerate(files, 1)
            ]
    return found


def _of_component(account: Account, name: str) -> list[ModelSource]:
    if not (component := account.resources.get(("inference-component", name))):
        return []
    state = component.state
    return [
        ModelSource(state["variant"], own) for kind, own, _ in state["awaited"] if kind == "model"
    ]


def _of_endpoint(account: Account, name: str, started: list[str]) -> list[ModelSource]:
    """Return an endpoint's log sources, including parts that have failed or been replaced.

    Such a part soon loses its record, but its log still says what happened.
    """
    fleet = Fleet(account, name)
    variants = {model: each.name for each in fleet.variants for model in each.models}
    for own in set(started) - account.seen.others:
        if is_part(own, name):
            variants[own] = _variant(account, fleet, own, variants.get(own))
    return [ModelSource(variant, model) for model, variant in variants.items()]


def _variant(account: Account, fleet: Fleet, model: str, in_force: str | None) -> str:
    """Return the name of the model's variant.

    Use the endpoint config, since the route does not name models that are loading or have failed.
    """
    config = _config(account, fleet, model)
    names = [each["VariantName"] for each in config.get("ProductionVariants", [])]
    shadows = [each["VariantName"] for each in config.get("ShadowProductionVariants", [])]
    # A part is NAME.VARIANT or NAME.v2.VARIANT, unless it belongs to the only variant. A container
    # without a name is numbered.
    part = re.sub(r"^\.v\d+(?=\.|$)", "", model.removeprefix(fleet.name)).split(".")[1:2]
    if len(names) == 1 and not set(part) & set(shadows):
        return names[0]
    return in_force or (part[0] if part and not part[0].isdigit() else DEFAULT_VARIANT)


def _config(account: Account, fleet: Fleet, model: str) -> Described:
    """Return the endpoint config that created the model, or {} if that is no longer known."""
    state, label = fleet.state, None
    if record := account.records.get(("model", model)):
        label = record.revisions[-1].label
    elif fleet.resource and not state.config:  # The endpoint's creation has failed.
        label = fleet.resource.request.get("EndpointConfigName")
    stored = account.resources.get(("endpoint-config", label or ""))
    configs = [state.release and state.release.config, state.config, stored and stored.request]
    return next((each for each in configs if each and each["EndpointConfigName"] == label), {})
