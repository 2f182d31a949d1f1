"""DJL Serving's front end: a request becomes an `Input`, and an `Output` becomes the response."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from urllib.parse import parse_qsl

from ...codecs import media
from ...errors import BadRequest, RequestError, TooLarge, as_request_error, text_of
from ...interface import Handler, Request, Response
from ..container import request_data
from .exchange import Input, Output, as_bytes, main_part
from .properties import Properties

FAILED = 424
_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"
_OUT_OF_MEMORY = ("No available memory for the cache blocks", "CUDA error: out of memory")


class Service(Handler):
    """A handler whose errors have the shape of `Output.error`."""

    def __init__(self, properties: Properties) -> None:
        self.properties = properties
        is_old = properties.is_before(31)
        Output._failure = "prediction failure" if is_old else "invoke handler failure"

    def error_response(self, error: RequestError, request: Request) -> Response:
        return response(Output().error(error.message, error.status))


def read(request: Request) -> Input:
    inputs = Input()
    for name, value in parse_qsl(request.query, keep_blank_values=True):
        inputs.content.add(name, as_bytes(value))
    parts = request_data.parts(request, whole="data")
    for name, (content, _) in parts.items():
        inputs.content.add(name, bytearray(content))
    # Scripts look up headers with SageMaker's capitalisation.
    for name, value in request.headers.items():
        if name != _ATTRIBUTES:
            inputs.properties[name.title().replace("Sagemaker", "SageMaker")] = value
    for pair in request.headers.get(_ATTRIBUTES, "").split(";"):
        name, sign, value = (each.strip() for each in pair.partition("="))
        if sign:
            spelt = next((k for k in inputs.properties if k.lower() == name.lower()), name)
            inputs.properties[spelt] = value
    if inputs.get_property("handler") is not None:
        raise BadRequest("A request cannot name the handler.")
    if (inputs.get_property("x-synchronous") or "true").lower() != "true":
        raise BadRequest("x-synchronous is not supported. Use rehost's asynchronous calls.")
    if inputs.get_property("X-Amzn-SageMaker-Adapter-Identifier") or inputs.contains_key("adapter"):
        raise RequestError("Adapters are not supported. Deploy the merged model.", FAILED)
    inputs.properties["requestId"] = request.id
    return inputs


def response(output: Output) -> Response:
    headers = [(str(name), str(value)) for name, value in output.properties.items()]
    kind = next((value for name, value in headers[::-1] if name.lower() == "content-type"), None)
    reply = Response(bytes(main_part(output.content) or b""), kind, output.code, headers)
    if output.stream_content is not None:
        reply.body, reply.chunks = b"", _chunks(output.stream_content, output)
    if output.finalize_function:
        reply.afterwards = [output.execute_finalize]
    return reply


def failure(error: Exception) -> RequestError:
    """Convert a handler's exception as LMI does: 507 if memory ran out, and otherwise 424."""
    if isinstance(error, TooLarge):
        return error
    message = text_of(error) or type(error).__name__
    is_out_of_memory = as_request_error(error).status == 507 or any(
        s in message for s in _OUT_OF_MEMORY
    )
    return RequestError(message, 507 if is_out_of_memory else FAILED)


def accepted(inputs: Input) -> str:
    accept, given = inputs.get_property("Accept"), inputs.get_property("Content-Type") or ""
    if not accept and given.startswith("tensor/"):
        return given
    return media.JSON if not accept or "*/*" in accept else accept


def _chunks(items: Iterable[object], output: Output) -> Iterator[bytes]:
    formatter = output.stream_output_formatter
    return (bytes(as_bytes(formatter(item) if formatter else item)) for item in items)
