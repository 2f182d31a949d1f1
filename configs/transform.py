"""The settings of a batch transform, which are those of SageMaker's CreateTransformJob."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from .errors import ConfigError
from .sagemaker.fields import Fields
from .settings import Settings

USUAL_PAYLOAD_MB = 6

_KEYS = {
    "ModelName": "model",
    "Environment": "env",
    "BatchStrategy": "batch_strategy",
    "MaxPayloadInMB": "max_payload_mb",
    "ModelClientConfig.InvocationsTimeoutInSeconds": "timeout",
    "ModelClientConfig.InvocationsMaxRetries": "max_retries",
    "TransformInput.DataSource.S3DataSource.S3Uri": "input",
    "TransformInput.DataSource.S3DataSource.S3DataType": "data_type",
    "TransformInput.ContentType": "content_type",
    "TransformInput.CompressionType": "compression_type",
    "TransformInput.SplitType": "split_type",
    "TransformOutput.S3OutputPath": "output",
    "TransformOutput.Accept": "accept",
    "TransformOutput.AssembleWith": "assemble_with",
    "DataProcessing.InputFilter": "input_filter",
    "DataProcessing.JoinSource": "join_source",
    "DataProcessing.OutputFilter": "output_filter",
}
# These fields do not affect the output. The last few come from DescribeTransformJob's reply.
_IGNORED = (
    "TransformJobName", "TransformResources", "MaxConcurrentTransforms", "Tags", "ExperimentConfig",
    "TransformJobArn", "TransformJobStatus", "FailureReason", "CreationTime", "TransformStartTime",
    "TransformEndTime", "ResponseMetadata",
)  # fmt: skip
_REFUSED = {
    "KmsKeyId": "Remove it, and make that key the default of the output's bucket.",
    "DataCaptureConfig": "Remove it. The input and the output hold all that it would name.",
}


def _fields() -> Fields:
    honoured: dict[str, str] = {}
    for path in _KEYS:
        for holder, name in pairwise(["CreateTransformJob", *path.split(".")]):
            honoured[holder] = f"{honoured.get(holder, '')} {name}"
    return Fields(honoured, " ".join(f"CreateTransformJob.{each}" for each in _IGNORED), _REFUSED)


FIELDS = _fields()


class Transform(Settings):
    input: str
    output: str
    data_type: Literal["S3Prefix", "ManifestFile"] = "S3Prefix"
    content_type: str | None = None
    accept: str | None = None
    split_type: Literal["None", "Line", "RecordIO", "TFRecord"] = "None"
    batch_strategy: Literal["MultiRecord", "SingleRecord"] | None = None
    max_payload_mb: NonNegativeFloat | None = None
    assemble_with: Literal["None", "Line"] | None = None
    compression_type: Literal["None", "Gzip"] = "None"
    input_filter: str = "$"
    join_source: Literal["None", "Input"] = "None"
    output_filter: str = "$"
    timeout: PositiveFloat = 600
    max_retries: NonNegativeInt = 3

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.reads_records and self.split_type not in ("None", "Line"):
            raise ValueError(f"filters and joins are for CSV and JSON, not for {self.split_type}")
        if self.joins and self.assemble_with not in (None, self.split_type):
            raise ValueError("a join needs the same --assemble-with as --split-type")
        return self

    @property
    def joins(self) -> bool:
        return self.join_source == "Input"

    @property
    def reads_records(self) -> bool:
        return self.joins or self.input_filter != "$" or self.output_filter != "$"

    @property
    def groups_records(self) -> bool:
        return self.split_type != "None" and self.batch_strategy != "SingleRecord"

    @property
    def max_payload(self) -> int:
        """The payload limit in bytes.

        With a limit of 0 SageMaker streams the file, which here means one request of any size.
        """
        if self.max_payload_mb == 0 and self.split_type == "None":
            return 2**62
        return max(int((self.max_payload_mb or USUAL_PAYLOAD_MB) * 2**20), 1)


def from_request(request: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the options in a CreateTransformJob request, and the fields that were ignored."""
    options, ignored = {}, []

    def read(path: str, value: Any) -> None:
        if path in _KEYS:
            options[_KEYS[path]] = value
        elif path in _IGNORED:
            ignored.append(path)
        elif isinstance(value, Mapping) and any(key.startswith(f"{path}.") for key in _KEYS):
            for key, inner in value.items():
                read(f"{path}.{key}", inner)
        elif value:
            remedy = _REFUSED.get(path.rpartition(".")[2], "Remove it.")
            raise ConfigError(f"rehost does not support the job's {path}. {remedy}")

    for key, value in request.items():
        read(key, value)
    return {key: value for key, value in options.items() if value not in (None, "")}, ignored


def in_request_terms(message: str) -> str:
    """Rewrite an error message to name the request's fields instead of the command's options."""
    fields = {option: path.rpartition(".")[2] for path, option in _KEYS.items()}
    return re.sub(
        r"(?<!\S)(?:--|args\.)([a-z_-]+)",
        lambda found: fields.get(found[1].replace("-", "_"), found[0]),
        message.removeprefix("args: "),
    )
