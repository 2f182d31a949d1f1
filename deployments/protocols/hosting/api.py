"""The route that AWS's clients post their calls to. Control answers all but those for logs."""

import json
from collections.abc import Mapping

from ....handlers import Request, RequestError, Response
from ....handlers.errors import Forbidden
from ...requests.hosting_call import AwsError, Call
from ...requests.log_sources import LOGS
from ..caller import Caller
from ..routing import Protocol, Route
from .logs import Control, Logs

_TARGET = "x-amz-target"
_CONTENT_TYPE = "application/x-amz-json-1.1"
_SERVICES = {
    "SageMaker": "sagemaker",
    "AnyScaleFrontendService": "application-autoscaling",
    "Logs_20140328": LOGS,
}
_MAX_BODY_MB = 2


def is_call(path: str, headers: Mapping[str, str]) -> bool:
    """Return whether this is an AWS API call. A cross-site page cannot send X-Amz-Target."""
    return not path and _TARGET in headers


class HostingApi(Protocol):
    def __init__(self, control: Control) -> None:
        self._control, self._logs = control, Logs(control)
        statuses = {
            200: "The operation's result",
            400: "ValidationException, or another error of the operation",
            403: "AccessDeniedException",
            503: "ServiceUnavailable",
        }
        inputs = {"X-Amz-Target": "header"}
        # Each operation checks the right that it needs.
        self.routes = [Route("POST", "/", self._answer, statuses, inputs, right=None)]

    def error_response(self, error: RequestError, request_id: str) -> Response:
        if isinstance(error, AwsError):
            status, name = error.status, error.kind
        elif isinstance(error, Forbidden):
            status, name = 403, Forbidden.kind
        elif error.status >= 500:
            status, name = error.status, "ServiceUnavailable" if error.status == 503 else error.kind
        else:
            status, name = AwsError.status, AwsError.kind
        body = json.dumps({"__type": name, "message": error.message}).encode()
        return Response(body, _CONTENT_TYPE, status)

    async def _answer(self, caller: Caller, request: Request) -> Response:
        """Call an operation of SageMaker's hosting API."""
        prefix, _, operation = request.headers.get(_TARGET, "").partition(".")
        if prefix not in _SERVICES:
            raise AwsError(
                "This route takes calls of SageMaker, Application Auto Scaling and CloudWatch "
                "Logs, named in X-Amz-Target. Call a model with POST /models/NAME/invoke.",
                "UnknownOperationException",
            )
        body, region = await caller.read_body(_MAX_BODY_MB), caller.aws_region or Call.region
        call = Call(_SERVICES[prefix], operation, body, region, caller.rights)
        answer = self._logs.answer if call.service == LOGS else self._control.hosting
        return Response(await answer(call), _CONTENT_TYPE)
