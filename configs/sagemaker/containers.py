"""Turns the containers of a SageMaker model, or of its model package, into rehost's models."""

import math
import re
from typing import Any

from ..imported import Imported
from . import model_id
from .resources import Described, Resources, Unreadable, as_s3, check_fields

Route = dict[str, Any]  # an endpoint's `model`, `variants`, `pipeline` or `targets`

_ASYNC_LIMITS = {"timeout_s": 3600, "max_body_mb": 1024}
# rehost unpacks a source with such a name. A .pt.tar or .pth.tar file is a torch checkpoint.
_PACKED = re.compile(r"(?<!\.pt)(?<!\.pth)\.tar$|\.(tar\.(gz|bz2|xz)|tgz|zip|mar)$", re.I)


class ContainerTranslation:
    """Adds one model to `made` for each container.

    Throughout, `shared` has the `args` that come from the variant or the inference component.
    """

    def __init__(self, resources: Resources, made: Imported, is_async: bool) -> None:
        self._resources, self._made, self._is_async = resources, made, is_async

    def add_model(
        self, model_name: str, name: str, shared: dict[str, Any], overrides: Described
    ) -> Route:
        model = check_fields(self._made, "Model", self._resources.describe("Model", model_name))
        given = model.get("Containers") or [model["PrimaryContainer"]]
        containers = [
            self._merged(found, overrides)
            for each in given
            for found in self._package_containers(each)
        ]
        is_direct = model.get("InferenceExecutionConfig", {}).get("Mode") == "Direct"
        # On SageMaker, the containers of an instance share its GPUs, so divide those among them.
        on_gpu = [each for each in containers if "-cpu" not in (each.get("Image") or "")]
        share = (shared["gpus"] or 0) / max(len(on_gpu), 1)
        share = math.floor(share) if share >= 1 else math.floor(share * 100) / 100
        labels = [each.get("ContainerHostname") or str(n) for n, each in enumerate(containers, 1)]
        stages = []
        for label, container in zip(labels, containers, strict=True):
            own = name if len(containers) == 1 and not is_direct else f"{name}.{label}"
            gpus = share if container in on_gpu else 0
            stages.append(self.add_container(container, own, shared | {"gpus": gpus}))
        if is_direct and len(set(labels)) < len(labels):
            self._made.unsupported.append("Give each container its own ContainerHostname.")
        if is_direct:
            return {"targets": dict(zip(labels, stages, strict=True))}
        return {"pipeline": stages} if len(stages) > 1 else {"model": stages[0]}

    def _package_containers(self, container: Described) -> list[Described]:
        if not (package := container.get("ModelPackageName")):
            return [container]
        described = self._resources.describe("ModelPackage", package)
        found = described.get("InferenceSpecification")
        if wanted := container.get("InferenceSpecificationName"):
            others = described.get("AdditionalInferenceSpecifications") or []
            found = next((each for each in others if each["Name"] == wanted), None)
        if not found:
            raise Unreadable(
                f"{package} has no InferenceSpecification {wanted or ''}".strip() + "."
            )
        chosen = {"InferenceSpecification": found, "AdditionalInferenceSpecifications": None}
        check_fields(self._made, "ModelPackage", described | chosen)
        if len(found["Containers"]) > 1:
            container = container | {"ContainerHostname": None}
        return [self._merged(each, container) for each in found["Containers"]]

    def _merged(self, container: Described, overrides: Described) -> Described:
        """Return the container with the overrides of the model or component that uses it."""
        if len(sources := {_source(container), _source(overrides)} - {""}) > 1:
            self._made.unsupported.append(f"It names two models: {' and '.join(sorted(sources))}.")
        env = (container.get("Environment") or {}) | (overrides.get("Environment") or {})
        return (
            container
            | {key: value for key, value in overrides.items() if value}
            | {"Environment": env}
        )

    def _files(self, container: Described) -> str:
        source, data = _source(container), _data(container)
        if data.get("CompressionType") == "None" and _PACKED.search(source):
            self._made.unsupported.append(
                f"Its CompressionType is None, and rehost would unpack {source}."
            )
        pinned = (data.get("ETag") or container.get("ModelDataETag") or "").strip('"')
        if pinned and (self._resources.etag(source) or pinned).strip('"') != pinned:
            self._made.unsupported.append(
                f"{source} has been replaced: it no longer has the model's ETag, {pinned}."
            )
        return source

    def add_container(self, container: Described, name: str, shared: dict[str, Any]) -> str:
        made = self._made
        # The ingress's own application has the name "ingress".
        name = made.unused_name(f"{name}.model" if name == "ingress" else name)
        env = dict(container.get("Environment") or {})
        source = self._files(container)
        if not source:
            source, env = model_id.as_source(env)
        if not source:
            source = f"./{name}"
            made.needs.append(f"Its image holds the model. Copy those files to {source}.")
        args = {"source": source, "image": container.get("Image"), "env": env, **shared}
        args["multi_model"] = container.get("Mode") == "MultiModel"
        if (container.get("MultiModelConfig") or {}).get("ModelCacheSetting") == "Disabled":
            made.needs.append(
                "Its ModelCacheSetting is not carried: archives stay loaded while there is room. "
                "Give a changed archive a new name."
            )
        if self._is_async:
            args |= _ASYNC_LIMITS
        if (args["gpus"] or 0) > 1:
            made.notes.append(
                f"A replica of {name} gets {args['gpus']:g} GPUs, as an instance had. Unless the "
                "model spreads over them, give it `gpus: 1` and more replicas."
            )
        args["replicas"] = args.get("replicas") != 1 and args.get("replicas")
        made.models[name] = {key: value for key, value in args.items() if value}
        return name


def _data(container: Described) -> Described:
    return (container.get("ModelDataSource") or {}).get("S3DataSource") or {}


def _source(container: Described) -> str:
    data = _data(container)
    address = as_s3(container.get("ModelDataUrl") or data.get("S3Uri") or "")
    return f"{address.rstrip('/')}/" if data.get("S3DataType") == "S3Prefix" else address
