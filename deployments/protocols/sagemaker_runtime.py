"""The routes that boto3's `sagemaker-runtime` client calls, with the errors that it knows."""

import json
import re
import struct
import zlib
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

from ...configs import Address
from ...configs.endpoint import DEFAULT_VARIANT
from ...handlers import Request, RequestError, Response
from ...handlers.errors import BadRequest, Forbidden, ModelNotFound, NotReady, Unavailable
from ..requests import targets
from ..requests.asynchronous import AsyncRequest
from ..requests.streams import StreamBroken
from . import web
from .caller import Caller
from .container import TARGET_MODEL
from .models import Dispatcher, Models, Router
from .routing import Protocol, Route
from .visible import VisibleModels

_PREFIX = "x-amzn-sagemaker-"
_MAX_INLINE = 128_000
_MAX_ORIGINAL_MESSAGE = 2048
_REFUSALS = {
    NotReady.kind: (429, "ModelNotReadyException"),
    Unavailable.kind: (503, "ServiceUnavailable"),
    Forbidden.kind: (403, "AccessDeniedException"),
}


class RuntimeApi(Protocol):
    def __init__(self, router: Router, models: Models) -> None:
        self._router, self._models = router, models
        statuses = {200: "The model's answer", 400: "ValidationError", 424: "ModelError"}
        statuses |= dict(_REFUSALS.values())
        route = partial(Route, right="invoke")
        self.routes = [
            route(
                "POST",
                "/endpoints/{name}/invocations",
                self._invoke,
                statuses,
                {TARGET_MODEL: "header"},
            ),
            route("POST", "/endpoints/{name}/invocations-response-stream", self._stream, statuses),
            route(
                "POST",
                "/endpoints/{name}/async-invocations",
                self._accept,
                {
                    202: "Stored",
                    400: "ValidationError",
                    403: "AccessDeniedException",
                    503: "ServiceUnavailable",
                },
            ),
        ]

    def formats_errors(self, path: str) -> bool:
        return path.startswith("/endpoints/") and path.count("/") > 2

    def error_response(self, error: RequestError, request_id: str) -> Response:
        plain = web.error_response(error, request_id)
        # SageMaker reports a crash, a timeout or a failed archive load as a ModelError.
        if error.status in (500, 502, 504, 507):
            return _model_error(plain)
        status, name = _REFUSALS.get(error.kind, (400, "ValidationError"))
        return _aws_error(
            status, name, {"Message": f"{error.message} (request {request_id})"}, plain
        )

    async def _invoke(self, caller: Caller, request: Request, name: str) -> Response:
        """InvokeEndpoint."""
        request.path, dispatcher = "", self._router.dispatcher
        response = await dispatcher.invoke(
            await self._resolve(caller, name, request, dispatcher), caller.pending
        )
        if response.status >= 300:  # A redirect counts as an error too.
            if isinstance(response.chunks, AsyncIterator):
                async for chunk in response.chunks:
                    response.body += chunk
                    if len(response.body) > 4 * _MAX_ORIGINAL_MESSAGE:
                        break
            return _model_error(response)
        response.status = 200
        if targets.INVOKED_VARIANT not in dict(response.headers):
            response.headers.append((targets.INVOKED_VARIANT, DEFAULT_VARIANT))
        return response

    async def _resolve(
        self, caller: Caller, name: str, request: Request, dispatcher: Dispatcher
    ) -> str:
        if name in dispatcher.endpoints:
            return name
        # The search for a model fetches a fresh table, which may have an endpoint of this name.
        try:
            model = await self._find_model(
                name, request, VisibleModels(self._models, caller.rights)
            )
        except BadRequest:
            if name not in self._router.endpoints:
                raise
            return name
        return name if name in self._router.endpoints else model

    async def _find_model(self, name: str, request: Request, models: VisibleModels) -> str:
        """Return the model to call.

        Unless `name` has targets of its own, TargetModel may name any model that the key may see.
        """
        defaults = {targets.VARIANT: DEFAULT_VARIANT, targets.COMPONENT: "", targets.CONTAINER: ""}
        for header, allowed in defaults.items():
            if (value := request.headers.get(header, allowed)) != allowed:
                await self._models.fresh()
                raise targets.unknown(header, value, f"{name[:200]}, which is one model")
        target = request.headers.get(targets.MODEL)
        try:
            if target and not await self._router.has_own_targets(name):
                return (await models.targeted(target)).name
            return (await models.named(name)).name
        except ModelNotFound as error:
            subject = "The target model was" if target else f"Endpoint {name[:200]} of this server"
            raise BadRequest(f"{subject} not found. {error.message}") from None

    async def _stream(self, caller: Caller, request: Request, name: str) -> Response:
        """InvokeEndpointWithResponseStream."""
        request.headers["accept"] = request.headers.get("x-amzn-sagemaker-accept", "*/*")
        response = await self._invoke(caller, request, name)
        if response.status != 200:
            return response
        headers = [pair for pair in response.headers if pair[0] != "content-length"]
        if response.content_type:
            headers.append(("x-amzn-sagemaker-content-type", response.content_type))
        return Response(b"", "application/vnd.amazon.eventstream", 200, headers, _events(response))

    async def _accept(self, caller: Caller, request: Request, name: str) -> Response:
        """InvokeEndpointAsync."""
        dispatcher = self._router.dispatcher
        options = {
            key.removeprefix(_PREFIX): value
            for key, value in request.headers.items()
            if key.startswith(_PREFIX) and value
        }
        location, body = options.get("inputlocation"), await caller.read_body(1)
        if bool(location) == bool(body) or len(body) > _MAX_INLINE:
            raise BadRequest("Give either an InputLocation or a Body of up to 128,000 bytes.")
        address = Address(location or "")
        if location and not (address.is_s3 and address.bucket and address.key):
            raise BadRequest("InputLocation must be the s3:// address of an object.")
        queued = AsyncRequest(
            {key: options[key] for key in ("content-type", "accept") if key in options},
            body,
            location,
            options.get("s3outputpathextension", "").strip("/"),
            options.get("filename"),
            _seconds(options, "RequestTTLSeconds") or AsyncRequest.ttl_s,
            _seconds(options, "InvocationTimeoutSeconds"),
        )
        options.setdefault("inference-id", queued.id)
        kept = {"inference-id", "custom-attributes"} & options.keys()
        queued.headers |= {_PREFIX + key: options[key] for key in kept}
        name = await self._resolve(caller, name, request, dispatcher)
        receipt = await self._router.accept(name, queued, dispatcher.endpoints)
        response = web.json_response({"InferenceId": options["inference-id"]})
        response.status = 202
        response.headers += [
            (f"{_PREFIX}outputlocation", receipt.output),
            (f"{_PREFIX}failurelocation", receipt.failure),
        ]
        return response


def _seconds(options: Mapping[str, str], name: str) -> int | None:
    value = options.get(name.lower())
    if value and not re.fullmatch("[1-9][0-9]{0,6}", value):
        raise BadRequest(f"{name} must be a whole number above 0.")
    return int(value) if value else None


def _model_error(response: Response) -> Response:
    text = response.body[: 4 * _MAX_ORIGINAL_MESSAGE].decode(errors="replace")
    original = text[:_MAX_ORIGINAL_MESSAGE]
    side = "client" if response.status < 500 else "server"
    body = {
        "Message": f"Received {side} error ({response.status}) from primary with "
        f'message "{original}".',
        "OriginalStatusCode": response.status,
        "OriginalMessage": original,
    }
    return _aws_error(424, "ModelError", body, response)


def _aws_error(status: int, name: str, body: Mapping[str, Any], cause: Response) -> Response:
    kept = [pair for pair in cause.headers if pair[0] == "retry-after"]
    headers = [("x-amzn-errortype", name), *kept]
    return Response(json.dumps(body).encode(), "application/json", status, headers)


async def _events(response: Response) -> AsyncIterator[bytes]:
    part = {
        ":message-type": "event",
        ":event-type": "PayloadPart",
        ":content-type": "application/octet-stream",
    }
    if not isinstance(response.chunks, AsyncIterator):
        yield event(part, response.body)
        return
    try:
        async for chunk in response.chunks:
            yield event(part, chunk)
    except StreamBroken as broken:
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
