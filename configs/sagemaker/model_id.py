"""The variables that name a container's model when it has no archive."""

from collections.abc import Mapping
from typing import Any

from ..addresses import Address

# Each variable that names a model, with those that give its revision. The first that is set counts.
_REVISIONS = {
    "HF_MODEL_ID": ("HF_MODEL_REVISION", "HF_REVISION", "OPTION_REVISION"),
    "OPTION_MODEL_ID": ("OPTION_REVISION",),
}
VARIABLES = (*_REVISIONS, *_REVISIONS["HF_MODEL_ID"])


def as_source(env: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model's address, or "" for a path in the container, and the variables that remain."""
    variable = next(filter(env.get, _REVISIONS), "HF_MODEL_ID")
    name, revision = env.get(variable), next(filter(None, map(env.get, _REVISIONS[variable])), "")
    is_known = isinstance(name, str) and isinstance(revision, str)
    if not (name and is_known) or name.startswith(("/", ".")):
        return "", dict(env)
    if not Address(name).is_local:
        # LMI takes a prefix in HF_MODEL_ID for the archive, so OPTION_MODEL_ID still has a say.
        return name, {key: value for key, value in env.items() if key != variable}
    rest = {key: value for key, value in env.items() if key not in VARIABLES}
    return f"hf://{name}@{revision}".rstrip("@"), rest
