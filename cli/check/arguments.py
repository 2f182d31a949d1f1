"""Turns the command line's sources and options into each model's settings."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...configs import ModelArgs
from ...configs.sagemaker import model_id
from ...handlers import secrets
from ...handlers.planning import discovery, variables
from ..output import Unable, note


def settings(env: Sequence[str], **others: str | bool | None) -> dict[str, Any]:
    """The keys of `args` that the options give to every model."""
    given = {"env": variables.hidden(dict(map(_variable, env))), **others}
    return {key: value for key, value in given.items() if value}


def models(sources: Sequence[str], shared: Mapping[str, Any]) -> list[ModelArgs]:
    if not sources:
        source, env = model_id.as_source(shared.get("env", {}))
        if not source:
            raise Unable("Give a SOURCE, or name a model on the Hub with --env HF_MODEL_ID=NAME.")
        sources, shared = [source], {**shared, "env": env}
    found: dict[str, ModelArgs] = {}
    for source in sources:
        args = ModelArgs.parse({"source": source, **shared}).anchored(Path.cwd())
        args.variables()
        secrets.register(args.secrets())
        if args.multi_model:
            found[args.source] = args
            continue
        addresses = discovery.addresses(args)
        if addresses == [args.source] and Path(args.source).is_dir():
            _note_archives(Path(args.source))
        for address in addresses:
            if address != args.script or address == args.source:
                found[address] = args.model_copy(update={"source": address})
    return list(found.values())


def _variable(text: str) -> tuple[str, str | dict[str, str]]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[\w.-]+", name):
        raise Unable("--env takes NAME=VALUE, or NAME alone for one in the environment.")
    return name, value if equals else {"from_env": name}


def _note_archives(folder: Path) -> None:
    if names := [path.name for path in discovery.archives_in(folder)]:
        note(f"{folder} is taken as one model. If {', '.join(names[:3])} are models, name them.")
