"""Classifies each field of SageMaker's API shapes. A field that is not listed here is refused."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

_VARIANT = """VariantName ModelName InstanceType InstancePools ServerlessConfig InitialInstanceCount
    CurrentInstanceCount InitialVariantWeight CurrentWeight ModelDataDownloadTimeoutInSeconds
    ContainerStartupHealthCheckTimeoutInSeconds"""
_CONTAINER = """ContainerHostname Image Mode Environment ModelDataUrl ModelDataETag ModelDataSource
    ModelPackageName InferenceSpecificationName MultiModelConfig"""
_COMPONENT = """InstanceType ModelName Container StartupParameters ComputeResourceRequirements
    BaseInferenceComponentName"""

# The fields that are translated, by the resource or the field that holds them.
_READ = {
    "Endpoint": "EndpointConfigName EndpointStatus ProductionVariants ShadowProductionVariants",
    "EndpointConfig": """ProductionVariants ShadowProductionVariants DataCaptureConfig
        AsyncInferenceConfig""",
    "ProductionVariants": _VARIANT,
    "ShadowProductionVariants": _VARIANT,
    "InstancePools": "InstanceType ModelNameOverride Priority CurrentInstanceCount",
    "ServerlessConfig": "MaxConcurrency ProvisionedConcurrency",
    "DataCaptureConfig": """EnableCapture InitialSamplingPercentage DestinationS3Uri CaptureOptions
        CaptureContentTypeHeader KmsKeyId""",
    "CaptureOptions": "CaptureMode",
    "CaptureContentTypeHeader": "CsvContentTypes JsonContentTypes",
    "AsyncInferenceConfig": "ClientConfig OutputConfig",
    "ClientConfig": "MaxConcurrentInvocationsPerInstance",
    "OutputConfig": "S3OutputPath S3FailurePath KmsKeyId",
    "Model": "PrimaryContainer Containers InferenceExecutionConfig",
    "InferenceExecutionConfig": "Mode",
    "PrimaryContainer": _CONTAINER,
    "Containers": _CONTAINER,
    "MultiModelConfig": "ModelCacheSetting",
    "ModelDataSource": "S3DataSource",
    "S3DataSource": "S3Uri S3DataType CompressionType ETag",
    "ModelPackage": "InferenceSpecification",
    "InferenceSpecification": "Containers Name",
    "InferenceComponent": "InferenceComponentName Specification RuntimeConfig",
    "Specification": _COMPONENT,
    "Container": "DeployedImage ArtifactUrl Environment",
    "DeployedImage": "SpecifiedImage",
    "StartupParameters": """ModelDataDownloadTimeoutInSeconds
        ContainerStartupHealthCheckTimeoutInSeconds""",
    "ComputeResourceRequirements": """NumberOfCpuCoresRequired NumberOfAcceleratorDevicesRequired
        MinMemoryRequiredInMb""",
    "RuntimeConfig": "DesiredCopyCount PlacementStatus",
    "PlacementStatus": "InstanceType CurrentCopyCount",
}

_NO_EFFECT = {
    "names, times and states": """EndpointName EndpointArn EndpointConfig.EndpointConfigName
        EndpointConfigArn Model.ModelName ModelArn InferenceComponentArn InferenceComponentStatus
        InferenceComponent.VariantName CreationTime LastModifiedTime FailureReason VariantStatus
        ResponseMetadata""",
    "what the endpoint's config or model says too": """Endpoint.DataCaptureConfig ResolvedImage
        Endpoint.AsyncInferenceConfig DeployedImages ResolutionTime ImageDigest
        CurrentServerlessConfig RuntimeConfig.CurrentCopyCount""",
    "updates, past or unfinished": """LastDeploymentConfig PendingDeploymentSummary DesiredWeight
        DesiredInstanceCount DesiredServerlessConfig""",
    "the machines": """ManagedInstanceScaling RoutingConfig CapacityReservationConfig VolumeSizeInGB
        AcceleratorPartitionLayouts AcceleratorPartitionType InferenceAmiVersion EnableSSMAccess
        VariantInstanceProvisionTimeoutInSeconds MemorySizeInMB MaxMemoryRequiredInMb
        DataCacheConfig SchedulingConfig CrossRegionTrafficConfig DeploymentRecommendation
        EndpointConfig.KmsKeyId""",
    "monitoring": "MetricsConfig ContainerMetricsConfig TracingConfig CoreDumpConfig",
    "the rights to read a model": "ExecutionRoleArn ImageConfig ModelAccessConfig HubAccessConfig",
    "the registry's records": """ModelPackage.ModelPackageName ModelPackageGroupName Description
        ModelPackageVersion ModelPackageRegistrationType ModelPackageArn ModelPackageDescription
        ValidationSpecification ModelPackageStatus ModelPackageStatusDetails CertifyForMarketplace
        ModelApprovalStatus ApprovalDescription CreatedBy LastModifiedBy MetadataProperties Domain
        ModelMetrics Task SamplePayloadUrl CustomerMetadataProperties DriftCheckBaselines SourceUri
        SkipModelValidation SecurityConfig ModelCard ModelLifeCycle ModelInput Framework
        FrameworkVersion NearestModelName SupportedContentTypes SupportedResponseMIMETypes
        SupportedTransformInstanceTypes SupportedRealtimeInferenceInstanceTypes""",
}

# rehost drops these fields. They change no response, but the operator must replace them.
NOT_CARRIED = {
    "NotificationConfig": "Use S3's events instead of SNS.",
    "VpcConfig": "The model has the network of its node.",
    "EnableNetworkIsolation": "The model has the network of its node.",
}
_WHY_REFUSED = {
    "ProductId": "The Marketplace hides a model's files.",
    "ExplainerConfig": "Clarify puts each answer in a reply of its own form.",
    "AdditionalModelDataSources": "Put those files with the model's, and use `rehost check`.",
}


_MAPS = ("Environment", "Tags")  # The user chooses the keys of these maps, so they are not checked.


@dataclass(frozen=True)
class Fields:
    """Says which fields are honoured, only echoed back, or refused.

    Each list of field names is one string, separated by white space.
    """

    honoured: Mapping[str, str]  # keyed by the parent operation, resource or field
    echoed: str = ""  # fields that have no effect here, as NAME or as PARENT.NAME
    refused: Mapping[str, str] = field(default_factory=dict)  # each with the reason

    def __or__(self, other: "Fields") -> "Fields":
        holders = {**self.honoured, **other.honoured}
        return Fields(
            {key: f"{self.honoured.get(key, '')} {other.honoured.get(key, '')}" for key in holders},
            f"{self.echoed} {other.echoed}",
            {**self.refused, **other.refused},
        )

    def fate(self, holder: str, name: str) -> Literal["honoured", "echoed", "refused"] | None:
        """Return None for a field that is not listed. Callers refuse such a field too."""
        if name in self.refused:
            return "refused"
        if name in self.honoured.get(holder, "").split():
            return "honoured"
        return "echoed" if {name, f"{holder}.{name}"}.intersection(self.echoed.split()) else None

    def unsupported(self, holder: str, value: Any) -> Iterator[str]:
        """Yield the names of the fields that are set, but are neither honoured nor echoed."""
        for shape in value if isinstance(value, list) else [value]:
            for name, inner in shape.items() if isinstance(shape, Mapping) else ():
                fate = self.fate(holder, name) if inner else "echoed"
                if fate == "honoured" and name not in _MAPS:
                    yield from self.unsupported(name, inner)
                elif fate not in ("honoured", "echoed"):
                    yield name

    def why(self, name: str) -> str:
        return self.refused.get(name, "It may change the answers.")


RESOURCES = Fields(_READ, " ".join(_NO_EFFECT.values()), _WHY_REFUSED)
