from __future__ import annotations

import io

from PIL import Image, UnidentifiedImageError

from ..errors import BadRequest, TooLarge
from .limits import MAX_PIXELS
from .text import require_content

# Pillow supports many more formats, but one of them (EPS) runs an external program on the body.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM")


def decode(body: bytes | bytearray, mode: str | None = "RGB") -> Image.Image:
    """Decode an image. If `mode` is None, the image keeps its own mode and its `format`."""
    require_content(body)
    try:
        image = Image.open(io.BytesIO(body), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        return image.convert(mode) if mode else image
    except Image.DecompressionBombError:
        raise TooLarge(
            f"The image is past the limit of {MAX_PIXELS:,} pixels. Shrink it."
        ) from None
    except UnidentifiedImageError:
        raise BadRequest(f"The body is not an image. Send one of: {', '.join(_FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRequest(f"The image is damaged: {error}") from None


def encode(image: Image.Image, image_format: str) -> bytes:
    out = io.BytesIO()
    image.save(out, format=image_format)
    return out.getvalue()
