"""rehost's entries in the config that Serve last applied."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from ray.serve.schema import ServeApplicationSchema

INGRESS_DEPLOYMENT, CONTROL_DEPLOYMENT = "ingress", "control"

Config = Mapping[str, Mapping[str, Any]]  # each application's entry, by its name


def is_built_by(builder: str, entry: Mapping[str, Any]) -> bool:
    pattern = rf"rehost\.deployments(\.builders)?[:.]{builder}"
    return bool(re.fullmatch(pattern, entry.get("import_path", "")))


def models(config: Config) -> Config:
    return {name: entry for name, entry in config.items() if is_built_by("model", entry)}


def ingress(config: Config) -> str | None:
    """The name of the first ingress, whose control manages the models."""
    return next((name for name, entry in config.items() if is_built_by("ingress", entry)), None)


def require_valid(entry: Mapping[str, Any]) -> None:
    """Raises `ValueError` if Serve would refuse the entry. The message has none of its values."""
    try:
        ServeApplicationSchema.model_validate({**entry, "import_path": "rehost.deployments:model"})
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    variables = entry.get("runtime_env", {}).get("env_vars", {})
    if not (isinstance(variables, dict) and all(isinstance(v, str) for v in variables.values())):
        raise ValueError("runtime_env.env_vars: give each variable's value as text")


def as_json(value: Any) -> Any:
    """Convert parsed YAML to JSON values. YAML also allows dates, and keys that are not strings."""
    return json.loads(json.dumps(value, default=str, skipkeys=True))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(as_json(value), sort_keys=True).encode()).hexdigest()[:32]
