"""The variables that name a container's model when it has no archive."""

from collections.abc import Mapping
from typing import Any

from ..addresses import Address

# Of each kind, the first that is set counts.
_NAMES = "OPTION_MODEL_ID", "HF_MODEL_ID"
_REVISIONS = "OPTION_REVISION", "HF_MODEL_REVISION", "HF_REVISION"
VARIABLES = (*_NAMES, *_REVISIONS)


def as_source(env: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model's address, or "" for a path in the container, and the variables that remain."""
    name, revision = (next(filter(None, map(env.get, keys)), "") for keys in (_NAMES, _REVISIONS))
    are_known = isinstance(name, str) and isinstance(revision, str)
    if not (name and are_known) or name.startswith(("/", ".")):
        return "", dict(env)
    if Address(name).is_local:
        name = f"hf://{name}@{revision}".rstrip("@")
    return name, {key: value for key, value in env.items() if key not in VARIABLES}
