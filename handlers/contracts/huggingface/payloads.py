"""The toolkit's request and response formats."""

from __future__ import annotations

import base64
import csv
import io
import re
import sys
from itertools import dropwhile
from typing import Any

import ujson

from ...codecs import arrays, media, tables, text
from ...errors import BadRequest, NotAcceptable, RequestError

IMAGE_FORMATS = {
    "image/png": "PNG",
    "image/jpeg": "JPEG",
    "image/tiff": "TIFF",
    "image/bmp": "BMP",
    "image/gif": "GIF",
    "image/webp": "WEBP",
    "image/x-image": "PNG",
}
_IMAGES = (*IMAGE_FORMATS, "image/jpg", "application/x-image")
_AUDIO = tuple(
    f"audio/{name}"
    for name in (
        "x-flac", "flac", "mpeg", "x-mpeg-3", "wave", "wav", "x-wav", "ogg", "webm", "mp4", "m4a",
        "x-m4a", "amr", "amr-wb", "amr-wb+", "x-audio",
    )
)  # fmt: skip
_COLUMNS = ("inputs", "question", "context")
_DECODABLE = (media.JSON, media.CSV, media.NPY, *_IMAGES, *_AUDIO)
_ENCODABLE = (media.JSON, media.CSV, media.NPY)


def decode(body: text.Body, content_type: str | None) -> Any:
    kind = media.require(content_type, _DECODABLE)
    if kind == media.JSON:
        return text.read_json(body, content_type)
    if kind == media.CSV:
        return _read_csv(body, content_type)
    raw = body.encode() if isinstance(body, str) else body
    text.require_content(raw)
    if kind == media.NPY:
        return arrays.from_npy(raw)
    if kind in _AUDIO:
        return {"inputs": bytes(raw)}
    from ...codecs import images

    return {"inputs": images.decode(raw)}


def choose(prediction: Any, accept: str | None) -> str:
    return media.choose(accept, (*_ENCODABLE, *(IMAGE_FORMATS if _is_image(prediction) else ())))


def encode(prediction: Any, accept: str | None) -> str | bytes:
    kind = choose(prediction, accept)
    if kind == media.JSON:
        return write_json(prediction)
    if kind == media.CSV:
        return _write_csv(prediction)
    if kind == media.NPY:
        return arrays.to_npy(prediction)
    return _image_bytes(prediction, IMAGE_FORMATS[kind])


def write_json(value: Any) -> str:
    try:
        return ujson.dumps(
            value, ensure_ascii=False, escape_forward_slashes=False, allow_nan=False, default=plain
        )
    except OverflowError as error:
        raise RequestError(f"The prediction cannot be written as JSON: {error}") from None


def _read_csv(body: text.Body, content_type: str | None) -> dict[str, Any]:
    content = text.decode(body, content_type)
    text.require_content(content)
    content = re.sub(r"\Asep=.\r?\n", "\n", content)  # Excel's first line
    # Try other delimiters only if the comma gives no known column. The toolkit failed on such a
    # body.
    for delimiter in ",;\t":
        header = next(csv.reader(content.strip().splitlines()[:1], delimiter=delimiter), [])
        names = [
            cell.strip().lower() if cell.strip().lower() in _COLUMNS else cell for cell in header
        ]
        if set(_COLUMNS) & set(names):
            break
    else:
        raise BadRequest(
            "The CSV needs a header row: a column named inputs, or question and context."
        )
    table = list(
        dropwhile(lambda row: not "".join(row[1]).strip(), tables.split(content, delimiter))
    )
    tables.require_even(table)
    records = [dict(zip(names, cells)) for _, cells in table[1:]]
    return {"inputs": [record["inputs"] for record in records] if "inputs" in names else records}


def _write_csv(prediction: Any) -> str:
    records = [prediction] if isinstance(prediction, dict) else prediction
    if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
        raise NotAcceptable(
            "This answer is nested, which CSV cannot hold. Ask for application/json."
        )
    out = io.StringIO()
    if records:
        writer = csv.DictWriter(out, list(dict.fromkeys(key for each in records for key in each)))
        writer.writeheader()
        writer.writerows(records)
    return out.getvalue()


def _is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def _image_bytes(image: Any, image_format: str) -> bytes:
    from ...codecs import images

    return images.encode(image, image_format)


def plain(value: Any) -> Any:
    if _is_image(value):
        return base64.b64encode(_image_bytes(value, "PNG")).decode()
    return text.plain(value)
