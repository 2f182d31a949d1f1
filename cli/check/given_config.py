"""A Serve config that is given in place of models."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ...configs import yamls
from ...configs.model import withhold
from .. import output

MODEL_PATH, INGRESS_PATH = "rehost.deployments:model", "rehost.deployments:ingress"


def read(sources: Sequence[str], shared: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the Serve config among `sources`, or None. A Cortex project's YAML does not count."""
    for path in map(Path, sources):
        if path.suffix.lower() not in (".yaml", ".yml") or not path.is_file():
            continue
        try:
            content = yaml.load(path.read_bytes(), yamls.Loader)
        except (OSError, yaml.YAMLError) as error:
            # The parser's own text quotes the line, which may hold a secret.
            line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
            problem = getattr(error, "problem", None) or type(error).__name__
            raise output.Unable(f"{path} cannot be read as YAML: {problem}, line {line}.") from None
        if isinstance(content, dict) and content.keys() & {"applications", "http_options"}:
            if len(sources) > 1:
                raise output.Unable(
                    f"{path} is a Serve config. Give it alone, or list the rest in it."
                )
            if shared:
                keys = " and ".join(f"`{key}`" for key in shared)
                raise output.Unable(f"With a Serve config, set {keys} in each model's `args`.")
            _withhold_keys(content)
            return content
    return None


def _withhold_keys(config: Mapping[str, Any]) -> None:
    """Hide the API keys' variables from any models that this command loads."""
    for _, args in applications(config, INGRESS_PATH):
        # Validating the ingress reports this error.
        with suppress(AttributeError, LookupError, TypeError):
            withhold([str(each["from_env"]) for each in args["keys"].values()])


def models(config: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each model's name and `args`."""
    if not (found := applications(config, MODEL_PATH)):
        raise output.Unable(f"The config has no application with the import_path {MODEL_PATH}.")
    return found


def applications(config: Mapping[str, Any], import_path: str) -> list[tuple[str, Any]]:
    listed = config.get("applications")
    return [
        (str(each.get("name", "default")), each.get("args") or {})
        for each in (listed if isinstance(listed, list) else [])
        if isinstance(each, dict) and is_built_by(each, import_path)
    ]


def is_built_by(application: Mapping[str, Any], import_path: str) -> bool:
    return str(application.get("import_path")).replace(":", ".") == import_path.replace(":", ".")
