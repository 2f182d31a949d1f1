"""An archive's models behind TensorFlow Serving's REST API, without the HTTP."""

from __future__ import annotations

import json
import re
from functools import partial
from pathlib import Path
from typing import Any, Tuple

from google.protobuf import json_format

from ....configs import LoadError
from ...batching.scheduler import DEFAULT_MAX_ROWS, BatchedCall
from ...errors import BadRequest, NotFound, as_request_error, summary
from ...planning.archive import Archive
from ...runtimes import saved_model
from ...runtimes.saved_model import Arrays, SavedModel, Signature
from . import bundles, converter, methods

_Call = Tuple[Signature, Arrays]
_ROUTE = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(/versions/(?P<version>[^/:]+)|/labels/(?P<label>[^/:]+))?"
    r"(:(?P<method>\w+)|(?P<metadata>/metadata))?"
)


class Serving:
    def __init__(self, archive: Archive) -> None:
        found = bundles.find(archive)
        self.default_name = bundles.default_name(archive, list(found))
        self.models = {
            name: {number: _load(folder, name) for number, folder in sorted(versions.items())}
            for name, versions in found.items()
        }
        batch = archive.options.batch
        self.batched = (
            BatchedCall(_run, batch.max_size or DEFAULT_MAX_ROWS) if batch.merge else None
        )

    def call(self, name: str, version: str | None, method: str, request: Any) -> bytes:
        """Run predict, classify or regress, and return the reply's body. Raises `RequestError`."""
        if method not in methods.BY_NAME:
            raise BadRequest(f"The method must be one of {', '.join(methods.BY_NAME)}.")
        number = self._version(name, version)
        signatures = self.models[name][number].signatures
        if not isinstance(request, dict):
            raise BadRequest("JSON Value is not an object with the key 'instances' or 'inputs'.")
        key = request.get("signature_name") or "serving_default"
        if not isinstance(key, str) or key not in signatures:
            raise BadRequest(
                f'Serving signature name: "{str(key)[:100]}" not found in signature def. '
                f"The model has: {', '.join(signatures)}."
            )
        reply = methods.BY_NAME[method](
            request, signatures[key], partial(self._run, signatures[key])
        )
        ((label, value),) = reply.items()
        written = json.dumps(value, ensure_ascii=False)
        if label == "predictions":  # TensorFlow Serving closes this list on a new line.
            written = f"{written[:-1]}\n    ]"
        # As in TensorFlow Serving, a string that is not UTF-8 is sent as its raw bytes.
        return f'{{\n    "{label}": {written}\n}}'.encode(errors="surrogateescape")

    def answer(self, verb: str, path: str, body: bytes) -> tuple[int, bytes]:
        """The status and body of the reply to any HTTP request."""
        try:
            return 200, self._answer(verb, path, body)
        except Exception as error:
            failure = as_request_error(error)
            return failure.status, error_body(failure.message)

    def _answer(self, verb: str, path: str, body: bytes) -> bytes:
        route = _ROUTE.fullmatch(path)
        if not route or verb != ("POST" if route["method"] else "GET"):
            raise BadRequest(f"Malformed request: {verb} {path[:200]}")
        name, version = route["name"], route["version"]
        if route["label"]:
            raise BadRequest(f"Unrecognized servable version label: {route['label'][:100]}")
        if route["method"]:
            request, *more = converter.json_values(body)
            if more:
                raise BadRequest(
                    "JSON Parse error: The document root must not be followed by other values."
                )
            return self.call(name, version, route["method"], request)
        number = self._version(name, version)
        if route["metadata"]:
            return json.dumps(self._metadata(name, number), indent=1).encode()
        status = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
        numbers = [number] if version else sorted(self.models[name], reverse=True)
        listing = [{"version": str(each), **status} for each in numbers]
        return json.dumps({"model_version_status": listing}, indent=1).encode()

    def _version(self, name: str, version: str | None) -> int:
        if version and not re.fullmatch(r"[0-9]{1,19}", version):
            raise BadRequest(f"The version {version[:100]!r} is not a number.")
        versions = self.models.get(name, {})
        number = int(version) if version else max(versions, default=-1)
        if number not in versions:
            asked = f"Specific({name[:100]}, {version})" if version else f"Latest({name[:100]})"
            raise NotFound(f"Servable not found for request: {asked}")
        return number

    def _metadata(self, name: str, number: int) -> dict[str, Any]:
        definitions = {
            key: json_format.MessageToDict(each.definition, preserving_proto_field_name=True)
            for key, each in self.models[name][number].signatures.items()
        }
        return {
            "model_spec": {"name": name, "signature_name": "", "version": str(number)},
            "metadata": {"signature_def": {"signature_def": definitions}},
        }

    def _run(self, signature: Signature, arrays: Arrays) -> Arrays:
        if self.batched and (batch := saved_model.batch_of(arrays)):
            return self.batched((signature, arrays), key=(signature, batch[0]), rows=batch[1])
        return signature(arrays)


def error_body(message: str) -> bytes:
    return json.dumps({"error": message}).encode()


def _run(calls: list[_Call]) -> list[Arrays]:
    return saved_model.run_together(calls[0][0], [arrays for _, arrays in calls])


def _load(folder: Path, name: str) -> SavedModel:
    try:
        return SavedModel(folder)
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(
            f"TensorFlow {saved_model.tf.__version__} cannot load the model {name}. If its files "
            "are whole, pin the tensorflow that saved it under `requirements`. "
            f"{summary(error)}"
        ) from None
