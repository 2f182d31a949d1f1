"""The sources of a CloudWatch log group's streams, which control reports to the ingress."""

from dataclasses import dataclass

LOGS = "logs"  # the service, as botocore names it
JOBS_GROUP = "/aws/sagemaker/TransformJobs"


@dataclass(frozen=True)
class ModelSource:
    """Each of the model's replicas has a stream, VARIANT/REPLICA."""

    variant: str
    model: str


@dataclass(frozen=True)
class JobSource:
    stream: str
    file: str | None  # among the head node's logs; None for a stream that stays empty
    started_ms: int


Source = ModelSource | JobSource
