"""Reads a JSON body into TGI's types. As in TGI, keys that the release lacks are ignored."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...codecs import media, text
from ...errors import BadRequest
from ...interface import Request
from .errors import Unreadable
from .releases import Release, Version


@dataclass(frozen=True)
class Type:
    name: str
    fits: Callable[[Any], bool]


@dataclass(frozen=True)
class Field:
    type: Type
    since: Version = ()
    nullable: bool = True
    required: bool = False


def _integer(name: str, low: int, end: int) -> Type:
    return Type(name, lambda value: type(value) is int and low <= value < end)


def _list_of(item: Type) -> Type:
    name = f"a sequence with {item.name} in each place"
    return Type(name, lambda value: isinstance(value, list) and all(map(item.fits, value)))


ANY = Type("anything", lambda value: True)
BOOLEAN = Type("a boolean", lambda value: isinstance(value, bool))
STRING = Type("a string", lambda value: isinstance(value, str))
OBJECT = Type("a map", lambda value: isinstance(value, dict))
F32 = Type("f32", lambda value: type(value) in (int, float) and abs(value) < 3.4e38)
I32 = _integer("i32", -(2**31), 2**31)
U32, U64 = _integer("u32", 0, 2**32), _integer("u64", 0, 2**64)
STRINGS, OBJECTS = _list_of(STRING), _list_of(OBJECT)
_FLAG = Field(BOOLEAN, nullable=False)

GENERATE = {
    "inputs": Field(STRING, nullable=False, required=True),
    "parameters": Field(OBJECT, nullable=False),
    "stream": _FLAG,
}
PARAMETERS = {
    # TGI falls back to the base model for an adapter that it has not loaded.
    "adapter_id": Field(STRING, (2, 1)),
    "best_of": Field(U64),
    "decoder_input_details": Field(BOOLEAN, (0, 9), nullable=False),
    "details": _FLAG,
    "do_sample": _FLAG,
    "frequency_penalty": Field(F32, (1, 4, 1)),
    "grammar": Field(OBJECT, (1, 4, 1)),
    "max_new_tokens": Field(U32),
    "repetition_penalty": Field(F32),
    "return_full_text": Field(BOOLEAN),
    "seed": Field(U64),
    "stop": Field(STRINGS, nullable=False),
    "temperature": Field(F32),
    "top_k": Field(I32),
    "top_n_tokens": Field(U32, (1, 0, 3)),
    "top_p": Field(F32),
    "truncate": Field(U64),
    "typical_p": Field(F32),
    "watermark": _FLAG,
}
_OPENAI = {
    "frequency_penalty": Field(F32),
    "max_tokens": Field(U32),
    "model": Field(STRING),
    "seed": Field(U64),
    "stream": _FLAG,
    "temperature": Field(F32),
    "top_p": Field(F32),
}
COMPLETION = {
    **_OPENAI,
    "prompt": Field(
        Type("one or more strings", lambda v: STRING.fits(v) or bool(v and STRINGS.fits(v))),
        nullable=False,
        required=True,
    ),
    "repetition_penalty": Field(F32),
    "stop": Field(STRINGS, (2, 0, 4)),
    "suffix": Field(STRING),
}
CHAT = {
    **_OPENAI,
    "logit_bias": Field(_list_of(F32)),  # TGI validates this and `n`, but uses neither.
    "logprobs": Field(BOOLEAN),
    "max_completion_tokens": Field(U32, (3, 0, 2)),
    "messages": Field(OBJECTS, nullable=False, required=True),
    "n": Field(U32),
    "presence_penalty": Field(F32, (1, 4, 1)),
    "response_format": Field(OBJECT, (2, 1)),
    "stop": Field(STRINGS, (1, 4, 4)),
    "stream_options": Field(OBJECT, (2, 3)),
    "tool_choice": Field(ANY, (1, 4, 3)),
    "tool_prompt": Field(STRING, (1, 4, 3)),
    "tools": Field(OBJECTS, (1, 4, 3)),
    "top_logprobs": Field(U32, (1, 4, 5)),
}
MESSAGE = {
    "role": Field(STRING, nullable=False, required=True),
    "content": Field(
        Type("a string or its parts", lambda value: STRING.fits(value) or OBJECTS.fits(value)),
        nullable=False,
        required=True,
    ),
}


def parse(request: Request) -> dict[str, Any]:
    essence = media.essence(request.content_type)
    if not (essence == media.JSON or essence.endswith("+json")):
        raise Unreadable("Expected request with `Content-Type: application/json`", 415)
    try:
        body = text.read_json(request.body, request.content_type)
    except BadRequest as error:
        message = f"Failed to parse the request body as JSON: {error.message}"
        raise Unreadable(message, error.status) from None
    if not isinstance(body, dict):
        raise mistyped("invalid type, expected a map")
    return body


def read(
    given: Mapping[str, Any], fields: Mapping[str, Field], release: Release, place: str = ""
) -> dict[str, Any]:
    """Validate `given`, and return the fields that this release knows and that are not null."""
    found = {}
    for name, field in fields.items():
        if field.required and name not in given:
            raise mistyped(f"missing field `{place}{name}`")
        if name in given and release.since(*field.since):
            if given[name] is None and field.nullable:
                continue
            if not field.type.fits(given[name]):
                raise mistyped(f"{place}{name}: invalid type or value, expected {field.type.name}")
            found[name] = given[name]
    return found


def mistyped(problem: str) -> Unreadable:
    return Unreadable(f"Failed to deserialize the JSON body into the target type: {problem}", 422)
