"""Turns a SageMaker endpoint into models, and into the endpoints that route to them.

The parts of an endpoint are named ENDPOINT.PART. SageMaker's names never contain a dot, so these
cannot collide with them.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, Protocol
from urllib.parse import unquote

from ..endpoint import DEFAULT_VARIANT
from ..imported import Imported
from ..model import ModelArgs
from . import fields, instances, model_id

Described = dict[str, Any]
Bounds = Mapping[str, tuple[int, int]]
Policies = Mapping[str, Mapping[str, Any]]  # extra keys for `replicas`, by resource id
Route = dict[str, Any]  # an endpoint's `model`, `variants`, `pipeline` or `targets`

_ASYNC_LIMITS = {"timeout_s": 3600, "max_body_mb": 1024}
_SERVERLESS_REQUESTS_PER_REPLICA = 16
_LOAD_LIMITS = "ModelDataDownloadTimeoutInSeconds", "ContainerStartupHealthCheckTimeoutInSeconds"
# rehost unpacks a source with such a name. A .pt.tar or .pth.tar file is a torch checkpoint.
_PACKED = re.compile(r"(?<!\.pt)(?<!\.pth)\.tar$|\.(tar\.(gz|bz2|xz)|tgz|zip|mar)$", re.I)


class Unreadable(Exception):
    pass


class Resources(Protocol):
    """Reads SageMaker's resources. Each method may raise `Unreadable`."""

    def describe(self, kind: str, name: str) -> Described: ...

    def components(self, endpoint: str) -> list[Described]: ...

    def etag(self, address: str) -> str | None: ...


def bounds(scalable_targets: Sequence[Described]) -> Bounds:
    """Return the minimum and maximum capacity of each scalable target, by resource id.

    An id has the form endpoint/NAME/variant/NAME or inference-component/NAME.
    """
    return {
        each["ResourceId"]: (each["MinCapacity"], each["MaxCapacity"])
        for each in scalable_targets
        if each["ScalableDimension"].endswith(("InstanceCount", "CopyCount"))
    }


def translate(resources: Resources, bounds: Bounds, endpoint: str) -> Imported:
    translation = Translation(resources, bounds, endpoint)
    described = translation.describe("Endpoint", endpoint)
    try:
        config = translation.describe("EndpointConfig", described["EndpointConfigName"])
    except Unreadable as error:
        raise Unreadable(
            f"{error} Only that names the endpoint's models, so write this one by hand."
        ) from None
    if (status := described["EndpointStatus"]) != "InService":
        translation.made.notes.append(f"On SageMaker it is {status}.")
    keys = "ProductionVariants", "ShadowProductionVariants"
    live = {each["VariantName"]: each for key in keys for each in described.get(key) or []}
    return translation.endpoint(config, live)


def model_of(variant: Described) -> str | None:
    """Return the variant's model name. An override in its first instance pool takes precedence."""
    first = min(variant.get("InstancePools") or [{}], key=lambda each: each.get("Priority", 0))
    return first.get("ModelNameOverride") or variant.get("ModelName")


def holds_components(config: Described) -> bool:
    """Return whether the config is for inference components, so that a variant has no model."""
    return not all(map(model_of, config["ProductionVariants"]))


class Translation:
    """Translates one endpoint, model or component. The names it creates start with `prefix`."""

    def __init__(
        self,
        resources: Resources,
        bounds: Bounds,
        name: str,
        prefix: str | None = None,
        policies: Policies | None = None,
    ) -> None:
        self._resources, self._bounds, self._policies = resources, bounds, policies or {}
        self._prefix = prefix or name
        self.made = Imported(name)
        self._config: Described = {}
        self._live: Mapping[str, Described] = {}

    def endpoint(
        self,
        config: Described,
        live: Mapping[str, Described],
        targets: Mapping[str, str] | None = None,
    ) -> Imported:
        """Translate an endpoint config.

        `live` has each variant's current weight and instance count. Pass `targets` if the inference
        components have already been translated separately.
        """
        self._config, self._live = config, live
        made, variants = self.made, config["ProductionVariants"]
        if holds_components(config):
            route = {"targets": self._components() if targets is None else dict(targets)}
            route = self._as_variant(variants[0], route) if len(variants) == 1 else route
        elif len(variants) == 1:
            route = self._as_variant(variants[0], self._variant(variants[0], self._prefix))
        else:
            route = {"variants": {each["VariantName"]: self._weighted(each) for each in variants}}
        route |= self._shadow(variants) | self._capture() | self._asynchronous()
        if route != {"model": made.name}:
            made.endpoints[made.name] = route
        return self._without_repeats()

    def model(self, name: str, instance_type: str = "") -> Imported:
        """Translate a model that has no endpoint. A pipeline's stages keep their order."""
        route = self._model(name, self._prefix, {"gpus": instances.gpus(instance_type)}, {})
        self._named(route, self._prefix)
        return self._without_repeats()

    def component(self, config: Described, component: Described) -> Imported:
        self._config = config
        self._component(component)
        return self._without_repeats()

    def _without_repeats(self) -> Imported:
        for messages in (self.made.needs, self.made.unsupported, self.made.notes):
            messages[:] = dict.fromkeys(messages)
        return self.made

    def describe(self, kind: str, name: str) -> Described:
        return self._check_fields(kind, self._resources.describe(kind, name))

    def _check_fields(self, kind: str, shape: Described) -> Described:
        for field in fields.RESOURCES.unsupported(kind, shape):
            if remedy := fields.NOT_CARRIED.get(field):
                self.made.notes.append(f"Its {field} is not carried. {remedy}")
            else:
                why = fields.RESOURCES.why(field)
                self.made.unsupported.append(f"rehost does not support its {kind}'s {field}. {why}")
        return shape

    def _pooled(self, variant: Described) -> Described:
        """Return the variant with the model and instance type of its first running pool."""
        live = self._live.get(variant["VariantName"], {}).get("InstancePools") or []
        running = {each["InstanceType"] for each in live if each.get("CurrentInstanceCount")}
        pools = sorted(variant.get("InstancePools") or [], key=lambda each: each["Priority"])
        pools = [each for each in pools if each["InstanceType"] in running] or pools[:1] or [{}]
        models = [each.get("ModelNameOverride") or variant.get("ModelName") for each in pools]
        if len(set(models)) > 1:
            self.made.needs.append(
                f"Its InstancePools run different models: {', '.join(map(str, models))}. Only the "
                "first is written. Add the others as variants if they answer differently."
            )
        kind = pools[0].get("InstanceType") or variant.get("InstanceType", "")
        if instances.has_other_chips(kind):
            self.made.unsupported.append(f"It runs on {kind}, whose chips rehost cannot use.")
        return variant | {"ModelName": models[0], "InstanceType": kind}

    def _as_variant(self, variant: Described, route: Route) -> Route:
        """Keep a single variant's name, since callers may target it and capture paths use it."""
        if (name := variant["VariantName"]) == DEFAULT_VARIANT:
            return route
        return {"variants": {name: {"model": self._named(route, f"{self._prefix}.{name}")}}}

    def _weighted(self, variant: Described) -> dict[str, Any]:
        name = f"{self._prefix}.{variant['VariantName']}"
        weight = self._weight(variant)
        return {"model": self._named(self._variant(variant, name), name), "weight": weight}

    def _weight(self, variant: Described) -> float:
        live = self._live.get(variant["VariantName"], {})
        return live.get("CurrentWeight", variant.get("InitialVariantWeight", 1))

    def _named(self, route: Route, name: str) -> str:
        if "model" in route:
            return route["model"]
        self.made.endpoints[name := self._unused(name)] = route
        return name

    def _unused(self, name: str) -> str:
        """Make `name` unique, since a container and a variant may have the same name."""
        while name in self.made.models or name in self.made.endpoints:
            name += "_"
        return name

    def _variant(self, variant: Described, name: str) -> Route:
        variant, label = self._pooled(variant), variant["VariantName"]
        count = self._live.get(label, {}).get("CurrentInstanceCount")
        scaled = variant_id(self.made.name, label)
        wanted = replicas(
            count or variant.get("InitialInstanceCount") or 1,
            self._bounds.get(scaled),
            self._policies.get(scaled),
        )
        if serverless := variant.get("ServerlessConfig"):
            most = math.ceil(serverless["MaxConcurrency"] / _SERVERLESS_REQUESTS_PER_REPLICA)
            wanted = {"min": 1 if serverless.get("ProvisionedConcurrency") else 0, "max": most}
        shared = {"replicas": wanted, "gpus": instances.gpus(variant["InstanceType"])}
        return self._model(variant["ModelName"], name, shared | _load_limit(variant), {})

    def _components(self) -> dict[str, str]:
        targets = {}
        for component in self._resources.components(self.made.name):
            if name := self._component(component):
                targets[component["InferenceComponentName"]] = name
        if not targets:
            raise Unreadable("It has no model, and no inference component that can be moved.")
        return targets

    def _component(self, component: Described) -> str | None:
        kind = self._pooled(self._config["ProductionVariants"][0])["InstanceType"]
        label, wanted = component["InferenceComponentName"], _specification(component, kind)
        if wanted.get("BaseInferenceComponentName"):
            self.made.needs.append(
                f"The component {label} is an adapter, and is left out. Merge it into its base."
            )
            return None
        chosen = {"Specification": wanted, "Specifications": None}
        self._check_fields("InferenceComponent", component | chosen)
        resources = wanted.get("ComputeResourceRequirements", {})
        shared = {
            "replicas": replicas(
                component.get("RuntimeConfig", {}).get("DesiredCopyCount", 1),
                self._bounds.get(f"inference-component/{label}"),
            ),
            "gpus": resources.get("NumberOfAcceleratorDevicesRequired"),
            "cpus": resources.get("NumberOfCpuCoresRequired"),
            "memory_mb": resources.get("MinMemoryRequiredInMb"),
            **_load_limit(wanted.get("StartupParameters", {})),
        }
        name, given = component_name(self.made.name, label), wanted.get("Container", {})
        own = {"ModelDataUrl": given.get("ArtifactUrl"), "Environment": given.get("Environment")}
        if model := wanted.get("ModelName"):
            return self._named(self._model(model, name, shared, own), name)
        image = given.get("DeployedImage", {}).get("SpecifiedImage")
        return self._container(own | {"Image": image}, name, shared)

    def _model(
        self, model_name: str, name: str, shared: dict[str, Any], overrides: Described
    ) -> Route:
        model = self.describe("Model", model_name)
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
            stages.append(self._container(container, own, shared | {"gpus": gpus}))
        if is_direct and len(set(labels)) < len(labels):
            self.made.unsupported.append("Give each container its own ContainerHostname.")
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
        self._check_fields("ModelPackage", described | chosen)
        if len(found["Containers"]) > 1:
            container = container | {"ContainerHostname": None}
        return [self._merged(each, container) for each in found["Containers"]]

    def _merged(self, container: Described, overrides: Described) -> Described:
        """Return the container with the overrides of the model or component that uses it."""
        if len(sources := {_source(container), _source(overrides)} - {""}) > 1:
            self.made.unsupported.append(f"It names two models: {' and '.join(sorted(sources))}.")
        env = (container.get("Environment") or {}) | (overrides.get("Environment") or {})
        return (
            container
            | {key: value for key, value in overrides.items() if value}
            | {"Environment": env}
        )

    def _files(self, container: Described) -> str:
        source, data = _source(container), _data(container)
        if data.get("CompressionType") == "None" and _PACKED.search(source):
            self.made.unsupported.append(
                f"Its CompressionType is None, and rehost would unpack {source}."
            )
        pinned = (data.get("ETag") or container.get("ModelDataETag") or "").strip('"')
        if pinned and (self._resources.etag(source) or pinned).strip('"') != pinned:
            self.made.unsupported.append(
                f"{source} has been replaced: it no longer has the model's ETag, {pinned}."
            )
        return source

    def _container(self, container: Described, name: str, shared: dict[str, Any]) -> str:
        made = self.made
        # The ingress's own application has the name "ingress".
        name = self._unused(f"{name}.model" if name == "ingress" else name)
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
        if self._config.get("AsyncInferenceConfig"):
            args |= _ASYNC_LIMITS
        if (args["gpus"] or 0) > 1:
            made.notes.append(
                f"A replica of {name} gets {args['gpus']:g} GPUs, as an instance had. Unless the "
                "model spreads over them, give it `gpus: 1` and more replicas."
            )
        args["replicas"] = args.get("replicas") != 1 and args.get("replicas")
        made.models[name] = {key: value for key, value in args.items() if value}
        return name

    def _shadow(self, variants: Sequence[Described]) -> Route:
        for shadow in self._config.get("ShadowProductionVariants") or []:
            found = self._weighted(shadow)
            percent = shadow_percent(found["weight"], map(self._weight, variants))
            return {"shadow": {"model": found["model"], "percent": percent}}
        return {}

    def _capture(self) -> Route:
        given = self._config.get("DataCaptureConfig") or {}
        if not given or not given.get("EnableCapture", True):
            return {}
        modes = "".join(each["CaptureMode"] for each in given["CaptureOptions"])
        capture = {
            "destination": _as_s3(given["DestinationS3Uri"]),
            "percent": given["InitialSamplingPercentage"],
            **{mode.lower(): False for mode in ("Input", "Output") if mode not in modes},
        }
        if kinds := given.get("CaptureContentTypeHeader"):
            capture["csv_types"] = kinds.get("CsvContentTypes", [])
            capture["json_types"] = kinds.get("JsonContentTypes", [])
        if key := given.get("KmsKeyId"):
            capture["kms_key"] = key
        return {"capture": capture}

    def _asynchronous(self) -> Route:
        if not (given := self._config.get("AsyncInferenceConfig")):
            return {}
        results = given["OutputConfig"]
        found = {
            "output": _as_s3(results.get("S3OutputPath", "")),
            "failure": _as_s3(results.get("S3FailurePath", "")),
            "kms_key": results.get("KmsKeyId"),
            "max_concurrency": given.get("ClientConfig", {}).get(
                "MaxConcurrentInvocationsPerInstance"
            ),
        }
        if not found["output"]:
            found["output"] = "./async-results"
            self.made.needs.append("It has no S3OutputPath. Set `async.output`.")
        return {"async": {key: value for key, value in found.items() if value}}


def shadow_percent(weight: float, others: Iterable[float]) -> float:
    return min(round(100 * weight / (sum(others) or 1), 2), 100)


def variant_id(endpoint: str, variant: str) -> str:
    """Return the variant's resource id in Application Auto Scaling."""
    return f"endpoint/{endpoint}/variant/{variant}"


def component_name(endpoint: str, component: str) -> str:
    """Return a component's model name, shortened if needed to leave room for a container's name."""
    name = f"{endpoint}.{component}"
    return name if len(name) <= 120 else f"{name[:111]}_{sha256(name.encode()).hexdigest()[:8]}"


def _specification(component: Described, kind: str) -> Described:
    """Choose among a component's specifications, of which there may be one per instance type.

    Prefer a type that has running copies, and then the variant's own type, `kind`.
    """
    placed = component.get("RuntimeConfig", {}).get("PlacementStatus") or []
    running = {each["InstanceType"] for each in placed if each.get("CurrentCopyCount")}
    return max(
        component.get("Specifications") or [component["Specification"]],
        key=lambda each: (each.get("InstanceType") in running, each.get("InstanceType") == kind),
    )


def _load_limit(settings: Described) -> dict[str, int]:
    seconds = sum(settings.get(key, 0) for key in _LOAD_LIMITS)
    is_longer = seconds > ModelArgs.model_fields["load_timeout_s"].default
    return {"load_timeout_s": seconds} if is_longer else {}


def _data(container: Described) -> Described:
    return (container.get("ModelDataSource") or {}).get("S3DataSource") or {}


def _source(container: Described) -> str:
    data = _data(container)
    address = _as_s3(container.get("ModelDataUrl") or data.get("S3Uri") or "")
    return f"{address.rstrip('/')}/" if data.get("S3DataType") == "S3Prefix" else address


def replicas(
    count: int, bounds: tuple[int, int] | None, policy: Mapping[str, Any] | None = None
) -> int | dict[str, Any]:
    if not bounds or bounds[1] < 1:
        return count or {"min": 0, "max": 1}
    least, most = bounds
    initial = {"initial": count} if max(least, 1) < count <= most else {}
    return least if least == most else {"min": least, "max": most, **initial, **(policy or {})}


def _as_s3(address: str) -> str:
    """Convert an object's HTTPS URL, which SageMaker also accepts, to an s3:// address."""
    host = r"s3[.-]?[\w.-]*amazonaws\.com(?:\.cn)?"
    if found := re.fullmatch(rf"https://(?:{host}/([^/]+)|([^/]+)\.{host})/(.*)", address):
        return f"s3://{found[1] or found[2]}/{unquote(found[3])}"
    return address
