"""How the built-in handlers read a body and write a prediction. Scripts import these too."""

from __future__ import annotations

import csv
import io
from typing import Any

from ...codecs import arrays, media, text
from .exchange import Input, Output


def decode(
    inputs: Input,
    content_type: str | None,
    key: str | None = None,
    require_csv_headers: bool = True,
) -> Any:
    kind = media.essence(content_type)
    if not kind and not inputs.get_as_bytes(key):
        return {"inputs": ""}
    if kind in ("", media.JSON):
        return text.read_json(inputs.get_as_bytes(key), content_type)
    if kind == media.CSV:
        return decode_csv(inputs, require_csv_headers)
    readers = {
        "text/plain": lambda key: [inputs.get_as_string(key)],
        "image/": inputs.get_as_image,
        "tensor/npz": inputs.get_as_npz,
        "tensor/ndlist": inputs.get_as_numpy,
        media.NPY: inputs.get_as_numpy,
        media.FORM: inputs.get_as_string,
        "": inputs.get_as_bytes,
    }
    return {"inputs": next(read for start, read in readers.items() if kind.startswith(start))(key)}


def decode_csv(inputs: Input, require_headers: bool = True) -> Any:
    if not require_headers:
        return arrays.decode(inputs.get_as_bytes(), media.CSV, numeric=True)
    records = inputs.get_as_csv()
    columns = str(list(records[0])).lower() if records else ""
    if not any(name in columns for name in ("inputs", "question", "context")):
        raise ValueError("The CSV needs a header row with inputs, or question and context.")
    return {"inputs": [each["inputs"] for each in records] if "inputs" in records[0] else records}


def encode(
    outputs: Output, prediction: Any, content_type: str | None, key: str | None = None
) -> None:
    kind = content_type or media.JSON
    if media.JSON in kind:
        outputs.add_as_json(prediction, key).add_property("Content-Type", media.JSON)
    elif media.CSV in kind:
        outputs.add(encode_csv(prediction), key).add_property("Content-Type", media.CSV)
    elif "tensor/npz" in kind:
        outputs.add_as_npz(prediction, key).add_property("Content-Type", "tensor/npz")
    else:
        outputs.add_as_numpy(prediction, key).add_property("Content-Type", "tensor/ndlist")


def encode_csv(content: Any) -> str:
    records, out = list(content), io.StringIO()
    writer = csv.DictWriter(out, records[0])
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue()
