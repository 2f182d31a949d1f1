"""Turns a SageMaker endpoint into models, and into the endpoints that route to them.

The parts of an endpoint are named ENDPOINT.PART. SageMaker's names never contain a dot, so these
cannot collide with them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

from ..endpoint import DEFAULT_VARIANT
from ..imported import Imported
from ..model import ModelArgs
from . import instances
from .capacity import Bounds, Policies, replicas, variant_id
from .containers import ContainerTranslation, Route
from .resources import Described, Resources, Unreadable, as_s3, check_fields, holds_components

_SERVERLESS_REQUESTS_PER_REPLICA = 16
_LOAD_LIMITS = "ModelDataDownloadTimeoutInSeconds", "ContainerStartupHealthCheckTimeoutInSeconds"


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
        route = self._containers.add_model(
            name, self._prefix, {"gpus": instances.gpus(instance_type)}, {}
        )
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
        return check_fields(self.made, kind, self._resources.describe(kind, name))

    @property
    def _containers(self) -> ContainerTranslation:
        is_async = bool(self._config.get("AsyncInferenceConfig"))
        return ContainerTranslation(self._resources, self.made, is_async)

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
        self.made.endpoints[name := self.made.unused_name(name)] = route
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
        return self._containers.add_model(
            variant["ModelName"], name, shared | _load_limit(variant), {}
        )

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
        check_fields(self.made, "InferenceComponent", component | chosen)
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
            return self._named(self._containers.add_model(model, name, shared, own), name)
        image = given.get("DeployedImage", {}).get("SpecifiedImage")
        return self._containers.add_container(own | {"Image": image}, name, shared)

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
            "destination": as_s3(given["DestinationS3Uri"]),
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
            "output": as_s3(results.get("S3OutputPath", "")),
            "failure": as_s3(results.get("S3FailurePath", "")),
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
