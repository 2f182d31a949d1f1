"""The decoding that Multi Model Server does before a handler sees a request."""

from typing import Any

from .. import media
from ..codecs import forms, text
from ..errors import BadRequest
from ..interface import Request


def request_data(request: Request, raw: bool) -> dict[str, Any]:
    """A request as Multi Model Server hands it over: a body, or the fields of a form."""
    kind = media.essence(request.content_type)
    # curl labels any body as a URL-encoded form, so that counts only when it looks like one.
    if forms.is_form(kind) and (kind != media.FORM or forms.looks_url_encoded(request.body)):
        return {
            name: bytearray(value.encode())
            if isinstance(value, str)
            else _value(value.file.read(), value.content_type, raw)
            for name, value in forms.read(request).items()
        }
    try:
        return {"body": _value(request.body, request.content_type, raw)}
    except BadRequest as error:
        error.message += " To pass bodies on undecoded, set `raw_body: true`."
        raise


def _value(body: bytes, content_type: str | None, raw: bool) -> Any:
    kind = media.essence(content_type)
    if not raw and kind == media.JSON:
        return text.read_json(body, content_type)
    if not raw and kind.startswith("text"):
        return text.decode(body, content_type)
    return bytearray(body)
