"""The decoding that Multi Model Server and TorchServe do before a handler sees a request."""

from __future__ import annotations

from typing import Any

from ...codecs import forms, media, text
from ...errors import BadRequest
from ...interface import Request


def parts(request: Request, whole: str = "body") -> dict[str, tuple[bytes, str | None]]:
    """Return a form's fields, each with its content type. Any other body is one field, `whole`."""
    kind = media.essence(request.content_type)
    # curl labels any body as a URL-encoded form by default, so trust that type only if the body
    # looks like a form.
    if forms.is_form(kind) and (kind != media.FORM or forms.looks_url_encoded(request.body)):
        return forms.raw_fields(request)
    return {whole: (request.body, request.content_type)}


def decoded(body: bytes, content_type: str | None, raw: bool) -> Any:
    kind = media.essence(content_type)
    try:
        if not raw and kind == media.JSON:
            return text.read_json(body, content_type)
        if not raw and kind.startswith("text"):
            return text.decode(body, content_type)
    except BadRequest as error:
        error.message += " To pass bodies on undecoded, set `raw_body: true`."
        raise
    return bytearray(body)
