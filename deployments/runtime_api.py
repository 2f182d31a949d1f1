"""The routes that boto3's `sagemaker-runtime` client calls, with the errors that it knows."""

import json
import struct
import zlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from ..handlers import Request, Response
from ..handlers.errors import BadRequest, Forbidden, ModelNotFound, NotReady, TimedOut, Unavailable
from . import web
from .fleet import Fleet
from .routing import Route

TARGET_MODEL = "X-Amzn-SageMaker-Target-Model"
_VARIANT = ("x-amzn-invoked-production-variant", "AllTraffic")
_MAX_ORIGINAL_MESSAGE = 2048
_REFUSALS = {
    NotReady.kind: (429, "ModelNotReadyException"),
    Unavailable.kind: (503, "ServiceUnavailable"),
    Forbidden.kind: (403, "AccessDeniedException"),
}


class RuntimeApi:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        statuses = {200: "The model's answer", 400: "ValidationError", 424: "ModelError"}
        statuses |= dict(_REFUSALS.values())
        self.routes = [
            Route(
                "POST",
                "/endpoints/{name}/invocations",
                self._invoke,
                statuses,
                {TARGET_MODEL: "header"},
            ),
            Route("POST", "/endpoints/{name}/invocations-response-stream", self._stream, statuses),
            Route(
                "POST", "/endpoints/{name}/async-invocations", self._refuse_async, {400: "Always"}
            ),
        ]

    async def _invoke(self, incoming: web.Incoming, request: Request, name: str) -> web.Answer:
        """InvokeEndpoint. The endpoint is a model's name, unless TargetModel names one."""
        catalog, target = self._fleet.catalog, request.headers.get(TARGET_MODEL.lower())
        try:
            state = await (catalog.targeted(target) if target else catalog.named(name))
        except ModelNotFound as error:
            subject = "The target model was" if target else f"Endpoint {name[:200]} of this server"
            raise BadRequest(f"{subject} not found. {error.message}") from None
        request.path = ""
        answer = await self._fleet.invoke(state, incoming, request)
        response = answer.response
        if response.status >= 400:
            if answer.rest:
                response.body = b"".join([piece async for piece in answer.rest])
            return web.Answer(as_aws_error(response))
        response.status = 200
        response.headers.append(_VARIANT)
        return answer

    async def _stream(self, incoming: web.Incoming, request: Request, name: str) -> web.Answer:
        """InvokeEndpointWithResponseStream."""
        request.headers["accept"] = request.headers.get("x-amzn-sagemaker-accept", "*/*")
        answer = await self._invoke(incoming, request, name)
        response = answer.response
        if response.status != 200:
            return answer
        headers = [pair for pair in response.headers if pair[0] != "content-length"]
        if response.content_type:
            headers.append(("x-amzn-sagemaker-content-type", response.content_type))
        head = Response(b"", "application/vnd.amazon.eventstream", headers=headers)
        return web.Answer(head, _events(answer))

    async def _refuse_async(
        self, incoming: web.Incoming, request: Request, name: str
    ) -> web.Answer:
        """InvokeEndpointAsync, which is not supported."""
        raise BadRequest("rehost does not support InvokeEndpointAsync. Use InvokeEndpoint.")


def as_aws_error(response: Response) -> Response:
    text = response.body[: 4 * _MAX_ORIGINAL_MESSAGE].decode(errors="replace")
    is_the_models = response.refusal in (None, TimedOut.kind) or response.status == 502
    if is_the_models:
        original = text[:_MAX_ORIGINAL_MESSAGE]
        side = "client" if response.status < 500 else "server"
        status, name = 424, "ModelError"
        body: dict[str, Any] = {
            "Message": f"Received {side} error ({response.status}) from primary with "
            f'message "{original}".',
            "OriginalStatusCode": response.status,
            "OriginalMessage": original,
        }
    else:
        status, name = _REFUSALS.get(response.refusal or "", (400, "ValidationError"))
        body = {"Message": json.loads(response.body)["message"]}
    kept = [pair for pair in response.headers if pair[0] == "retry-after"]
    return Response(
        json.dumps(body).encode(), "application/json", status, [("x-amzn-errortype", name), *kept]
    )


async def _events(answer: web.Answer) -> AsyncIterator[bytes]:
    part = {
        ":message-type": "event",
        ":event-type": "PayloadPart",
        ":content-type": "application/octet-stream",
    }
    if answer.rest is None:
        yield event(part, answer.response.body)
        return
    try:
        async for chunk in answer.rest:
            yield event(part, chunk)
    except web.StreamBroken as broken:
        code = "ModelInvocationTimeExceeded" if broken.timed_out else "StreamBroken"
        headers = {
            ":message-type": "exception",
            ":exception-type": "ModelStreamError",
            ":content-type": "application/json",
        }
        yield event(headers, json.dumps({"Message": str(broken), "ErrorCode": code}).encode())


def event(headers: Mapping[str, str], payload: bytes) -> bytes:
    """One frame of AWS's event stream encoding. The 7 marks a header as text."""
    packed = b"".join(
        struct.pack(
            f">B{len(name)}sBH{len(value)}s",
            len(name),
            name.encode(),
            7,
            len(value),
            value.encode(),
        )
        for name, value in headers.items()
    )
    prelude = struct.pack(">II", 16 + len(packed) + len(payload), len(packed))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + packed + payload
    return frame + struct.pack(">I", zlib.crc32(frame))
