"""Reads the body of a hosting call, and refuses what its operation does not allow or honour."""

import json
from collections.abc import Collection
from itertools import islice
from typing import Any

from ...configs.model import NAME
from ...configs.sagemaker import Described, shapes
from ...configs.sagemaker.fields import Fields
from .hosting_call import AwsError, Call

_SHOWN_PROBLEMS = 5


def unknown(call: Call, served: Collection[str]) -> AwsError:
    return AwsError(
        f"rehost does not serve the operation {call.operation[:100]!r} of {call.service}. It "
        f"serves {', '.join(sorted(served))}.",
        "UnknownOperationException",
    )


def request_of(call: Call, fields: Fields) -> Described:
    """Parse and validate a call's body. This blocks while botocore loads the service's model."""
    try:
        request = json.loads(call.body or b"{}", object_hook=_without_nulls)
        json.dumps(request, ensure_ascii=False).encode()  # This raises for a lone surrogate.
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict):
        raise AwsError("The body must be a JSON object.", "SerializationException")
    # Names from the Serve config may have characters that SageMaker's pattern refuses.
    name = request.get("EndpointName")
    is_own_name = isinstance(name, str) and NAME.fullmatch(name)
    exempt = {"EndpointName": "a"} if is_own_name and call.operation != "CreateEndpoint" else {}
    found = shapes.problems(shapes.input_shape(call.service, call.operation), request | exempt)
    if problems := list(islice(found, _SHOWN_PROBLEMS)):
        errors = "error" if len(problems) == 1 else "errors"
        raise AwsError(f"{len(problems)} validation {errors} detected: {'; '.join(problems)}")
    for field in fields.unsupported(call.operation, request):
        raise AwsError(f"rehost does not support {field}. {fields.why(field)}")
    return request


def _without_nulls(members: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value is not None}
