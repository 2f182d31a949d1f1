"""What must hold before serve.pkl is unpickled."""

import hashlib
import hmac
import json
import pickletools
import sys
from typing import Any

from ...configs import LoadError
from ..contract import Archive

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
    if (built := _other_python(archive)) and _holds_bytecode(content):
        raise LoadError(
            f"{PICKLE} holds bytecode of Python {built}, which Python {_here()} cannot run. Run "
            f"rehost on Python {built}, or build again with the classes in an importable module."
        )
    return content


def python_warning(archive: Archive) -> str | None:
    built = _other_python(archive)
    return built and f"The archive was built on Python {built}, and this is Python {_here()}."


def _metadata(archive: Archive) -> dict[str, Any]:
    try:
        return dict(json.loads((archive.root / "code/metadata.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(
            f"code/metadata.json, which vouches for {PICKLE}, is unreadable: {error}"
        ) from None


def _here() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _other_python(archive: Archive) -> str | None:
    version = _metadata(archive).get("python_version") or archive.env.get("LOCAL_PYTHON")
    minor = ".".join(str(version).split(".")[:2])
    return minor if version and minor != _here() else None


def _holds_bytecode(content: bytes) -> bool:
    """cloudpickle names the code type when it stores a function by value."""
    return any(argument == "CodeType" for _, argument, _ in pickletools.genops(content))
