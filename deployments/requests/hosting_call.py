"""One call to SageMaker's hosting API or to a related AWS service, and the errors of those APIs."""

from dataclasses import dataclass, field

from ...handlers import RequestError
from .rights import Rights

_READING = ("Describe", "List", "Get", "Filter")


@dataclass(frozen=True)
class Call:
    service: str  # as botocore names it
    operation: str
    body: bytes = field(default=b"", repr=False)
    region: str = "us-east-1"
    rights: Rights = Rights()

    @property
    def is_change(self) -> bool:
        return not self.operation.startswith(_READING)


class AwsError(RequestError):
    """An AWS error. `kind` is its name in the API. Clients match on that, and on the message."""

    status = 400
    kind = "ValidationException"

    def __init__(self, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind or self.kind
