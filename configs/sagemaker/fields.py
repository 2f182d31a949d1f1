"""What becomes of each field of SageMaker's shapes. One that is not listed here is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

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

_NO_BEARING = {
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
_IGNORED = {name for names in _NO_BEARING.values() for name in names.split()}

# These change no answer, but the operator must provide them in another way.
NOT_CARRIED = {
    "NotificationConfig": "Use S3's events instead of SNS.",
    "VpcConfig": "The model has the network of its node.",
    "EnableNetworkIsolation": "The model has the network of its node.",
}
WHY_REFUSED = {
    "ProductId": "The Marketplace hides a model's files.",
    "ExplainerConfig": "Clarify puts each answer in a reply of its own form.",
    "AdditionalModelDataSources": "Put those files with the model's, and use `rehost check`.",
}


def untranslated(holder: str, value: Any) -> Iterator[str]:
    """The fields that are set and may matter, and that the translation does not read."""
    for shape in value if isinstance(value, list) else [value]:
        for name, inner in shape.items() if isinstance(shape, Mapping) else ():
            if not inner or name == "Environment" or {name, f"{holder}.{name}"} & _IGNORED:
                continue
            is_read = name in _READ.get(holder, "").split()
            yield from untranslated(name, inner) if is_read else [name]
