"""The headers by which SageMaker's callers pick a part of an endpoint."""

from ...handlers.errors import BadRequest

VARIANT = "x-amzn-sagemaker-target-variant"
COMPONENT = "x-amzn-sagemaker-inference-component"
CONTAINER = "x-amzn-sagemaker-target-container-hostname"
MODEL = "x-amzn-sagemaker-target-model"
INVOKED_VARIANT = "x-amzn-invoked-production-variant"

# boto3's parameter name for each header.
NAMES = {
    VARIANT: "TargetVariant",
    COMPONENT: "InferenceComponentName",
    CONTAINER: "TargetContainerHostname",
    MODEL: "TargetModel",
}


def unknown(header: str, value: str, owner: str, way_out: str = "Leave it out.") -> BadRequest:
    return BadRequest(f"{NAMES[header]} {value[:200]!r} does not exist in {owner}. {way_out}")
