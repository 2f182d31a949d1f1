"""The variables that name a container's model when it has no archive."""

from collections.abc import Mapping
from typing import Any

from ..addresses import Address

# Maps each variable that names a model to those that give its revision. The first one set wins.
_REVISIONS = {
    "HF_MODEL_ID": ("HF_MODEL_REVISION", "HF_REVISION", "OPTION_REVISION"),
    "OPTION_MODEL_ID": ("OPTION_REVISION",),
}
VARIABLES = (*_REVISIONS, *_REVISIONS["HF_MODEL_ID"])


def as_source(env: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the source address that the variables name, and the remaining variables.

    The address is "" if they name no model, or a path inside the container.
    """
    variable = next(filter(env.get, _REVISIONS), "HF_MODEL_ID")
    name, revision = env.get(variable), next(filter(None, map(env.get, _REVISIONS[variable])), "")
    is_known = isinstance(name, str) and isinstance(revision, str)
    if not (name and is_known) or name.startswith(("/", ".")):
        return "", dict(env)
    if not Address(name).is_local:
        # LMI treats an S3 prefix in HF_MODEL_ID as the archive, so OPTION_MODEL_ID still applies.
        return name, {key: value for key, value in env.items() if key != variable}
    rest = {key: value for key, value in env.items() if key not in VARIABLES}
    return f"hf://{name}@{revision}".rstrip("@"), rest
