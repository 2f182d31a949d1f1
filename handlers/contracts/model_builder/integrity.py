"""The checks that serve.pkl must pass before it is unpickled."""

from __future__ import annotations

import hashlib
import hmac
import json
import pickletools
import re
from typing import Any

from ....configs import LoadError
from ...planning.archive import Archive

PICKLE = "code/serve.pkl"
_KEY = "SAGEMAKER_SERVE_SECRET_KEY"


def verified_pickle(archive: Archive) -> bytes:
    if not (archive.root / PICKLE).is_file():
        raise LoadError(f"A ModelBuilder archive needs {PICKLE}, and this one lacks it.")
    content = (archive.root / PICKLE).read_bytes()
    if key := archive.env.get(_KEY):
        digest = hmac.new(key.encode(), content, hashlib.sha256).hexdigest()
        advice = f"{_KEY} must be the key of this very build. Unset it if the SDK used none."
    else:
        digest = hashlib.sha256(content).hexdigest()
        advice = f"If an older SDK built it, copy {_KEY} from the endpoint into `env`."
    if not hmac.compare_digest(
        digest.encode(), str(_metadata(archive).get("sha256_hash")).encode()
    ):
        raise LoadError(f"{PICKLE} does not match the hash in metadata.json. {advice}")
    return content


def built_on(archive: Archive) -> str | None:
    """The version of Python that wrote the pickle, such as 3.9."""
    return minor(_metadata(archive).get("python_version") or archive.env.get("LOCAL_PYTHON"))


def minor(version: object) -> str | None:
    found = re.match(r"\d+\.\d+", str(version))
    return found and found[0]


def holds_bytecode(content: bytes) -> bool:
    """Whether the pickle names CodeType, as it does when cloudpickle stores a function by value."""
    return any(argument == "CodeType" for _, argument, _ in pickletools.genops(content))


def holds_only_a_schema(content: bytes) -> bool:
    """Whether the pickle lacks a model.

    The SDK pickles a model or spec in a pair with its schema.
    """
    steps = [step.name for step, _, _ in pickletools.genops(content) if step.name != "MEMOIZE"]
    return steps[-2] != "TUPLE2"


def other_bytecode(built: str, running: str | None) -> LoadError:
    """The error for bytecode of another Python version, which could crash or give wrong results."""
    return LoadError(
        f"{PICKLE} holds bytecode of Python {built}, which Python {running} cannot run. Leave "
        "`python` unset to run it on its own version (3.8 or later), or build again with the "
        "classes in an importable module."
    )


def _metadata(archive: Archive) -> dict[str, Any]:
    try:
        return dict(json.loads((archive.root / "code/metadata.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(
            f"code/metadata.json, which vouches for {PICKLE}, is unreadable: {error}"
        ) from None
