"""Reads JSON in the ingress without holding up its event loop.

`json.loads` keeps the GIL until it is done, so a thread would stall every caller too.
"""

import asyncio
import codecs
import io
import json
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from ...handlers.codecs import media, text
from ...handlers.errors import BadRequest, TooLarge

# A body of up to this many bytes is parsed on the loop, in about a millisecond at worst.
SMALL = 16 << 10
_SLICE = 32 << 10

# JSON may write any letter of a key as an escape.
_KEY = b"".join(rb"(?:%c|\\u00(?i:%x))" % (letter, letter) for letter in b"model")
_MODEL = re.compile(rb'[{,]"%s":("(?:[^"\\]|\\.){0,1024}+")?' % _KEY)
_LONGEST_MATCH = 2100
_DEPTH_CHANGE = np.array([(c in b"[{") - (c in b"]}") for c in range(256)], np.int8)

_CHECK = "import json, sys; json.loads(sys.stdin.buffer.read().decode('utf-8-sig'))"
# One check runs at a time, since parsed JSON can take 30 times the memory of its text.
_CHECKING = ThreadPoolExecutor(1, thread_name_prefix="json")


def read_settings(body: bytes) -> Any:
    """Parse the body of a model management call, which must be small."""
    if len(body) > SMALL:
        raise TooLarge(f"This route takes a body of up to {SMALL >> 10} KB.")
    return text.read_json(body) if body else {}


async def find_model(body: bytes, content_type: str | None) -> str | None:
    """Return the `model` member of a JSON object, if it is a string.

    If the key is repeated, the last value counts, as in the model's own parser. That parser also
    reports any syntax errors in a large body.
    """
    if len(body) <= SMALL:
        given = text.read_json(body, content_type)
        name = given.get("model") if isinstance(given, dict) else None
        return name if isinstance(name, str) else None
    recent, value = b"", None
    for piece in _outermost(_slices(body, content_type)):
        recent = recent[-_LONGEST_MATCH:] + piece
        if values := _MODEL.findall(recent):
            value = values[-1]
        await asyncio.sleep(0)
    return text.read_json(value) if value else None


async def is_json(body: bytes) -> bool:
    """Return whether the body is valid JSON. A large body is parsed in a separate process."""
    if len(body) > SMALL:
        command = [sys.executable, "-I", "-S", "-c", _CHECK]
        check = partial(subprocess.run, command, input=body, stderr=subprocess.DEVNULL)
        return (await asyncio.wrap_future(_CHECKING.submit(check))).returncode == 0
    try:
        text.read_json(body)
    except BadRequest:
        return False
    return True


def with_member(fields: Mapping[str, Any], key: str, value: bytes) -> bytes:
    """Encode `fields` as a JSON object, adding a member whose `value` is already encoded."""
    start = json.dumps({**fields, key: None}, indent=2).removesuffix("null\n}")
    return b"".join([start.encode(), value.removeprefix(codecs.BOM_UTF8), b"\n}\n"])


def _slices(body: bytes, content_type: str | None) -> Iterator[bytes]:
    """The body in UTF-8, a slice at a time."""
    charset = media.charset(content_type) or "utf-8"
    try:
        reader = io.TextIOWrapper(io.BytesIO(body), charset, newline="")
        while piece := reader.read(_SLICE):
            yield piece.encode()
    except (LookupError, ValueError):
        raise BadRequest(
            f"The body is not {charset} text. Send UTF-8 that is not compressed with gzip, or "
            "name the encoding in Content-Type."
        ) from None


def _outermost(slices: Iterator[bytes]) -> Iterator[bytes]:
    """Each slice of JSON without its nested values, and without the space between its tokens."""
    depth, was_in_string, escape = 0, False, b""
    for piece in slices:
        # Once the escapes are blanked out, every quote that is left opens or closes a string.
        plain = (escape + piece).replace(b"\\\\", b"__").replace(b'\\"', b"__")[len(escape) :]
        escape = b"\\" if plain.endswith(b"\\") else b""
        codes = np.frombuffer(plain, np.uint8)
        in_string = np.logical_xor.accumulate(codes == ord('"')) ^ was_in_string
        depths = np.cumsum(_DEPTH_CHANGE.take(codes) * ~in_string) + depth
        depth, was_in_string = depths[-1], in_string[-1]
        is_kept = (depths == 1) & (in_string | (codes > ord(" ")))
        yield np.frombuffer(piece, np.uint8)[is_kept].tobytes()
