"""What may be deployed while the server runs: only what lies under `allow_sources`."""

import copy
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...configs import Address, ConfigError, ModelArgs
from ...configs.endpoint import Endpoint
from ...configs.model import FromEnv, FromFile, is_withheld
from ...handlers.errors import Forbidden
from ...handlers.planning import addresses
from . import documents


def require_enabled(prefixes: Sequence[str]) -> None:
    if not prefixes:
        raise Forbidden(
            "Loading a model runs its code, so deploying, loading and unloading are off. List the "
            "permitted source prefixes in the ingress's args, as in allow_sources: [s3://bucket/], "
            "and apply the config again."
        )


def require_allowed_model(
    args: ModelArgs, known: Sequence[ModelArgs], prefixes: Sequence[str]
) -> None:
    """Refuse a model whose settings name an address outside `allow_sources`.

    `known` holds the ingress's defaults and the serving revision, whose addresses are accepted. The
    source is checked even if it is unchanged, since a new variable or package can run code too.
    """
    require_enabled(prefixes)
    if args.command and args.command not in [each.command for each in known]:
        raise Forbidden("`command` can be set only in the Serve config.")
    allowed_source(args.source, prefixes)
    for address in set(_of_model(args)).difference(*map(_of_model, known)):
        allowed_source(address, prefixes)
    for name, value in args.env.items():
        if isinstance(value, FromEnv):
            _require_no_key(f"args.env.{name}", [value.from_env])
    added = _of_variables(args).difference(*map(_of_variables, known))
    _require_allowed_variables("args.env", added, prefixes)


def require_allowed_ray_variables(
    variables: Collection[tuple[str, str]], prefixes: Sequence[str]
) -> None:
    """Check the variables of a `runtime_env`, in whose values Ray expands $NAME and ${NAME}."""
    for name, value in sorted(variables):
        _require_no_key(f"env_vars.{name}", [name, *re.findall(r"\$\{([^}]*)}", value)])
        _require_no_key(f"env_vars.{name}", re.findall(r"\$(\w+)", value, re.ASCII))
        _require_allowed_variables("env_vars", addresses.in_variables({name: value}), prefixes)


def _require_no_key(setting: str, variables: Sequence[str]) -> None:
    for variable in filter(is_withheld, variables):
        raise Forbidden(f"{setting} cannot use {variable}, which holds one of the server's keys.")


def _require_allowed_variables(
    setting: str, named: Collection[tuple[str, str]], prefixes: Sequence[str]
) -> None:
    for name, address in sorted(named):
        try:
            allowed_source(address, prefixes)
        except Forbidden:  # The original message includes the value, which may be a secret.
            raise Forbidden(
                f"{setting}.{name} names an address that is neither in the model's archive nor "
                "under the ingress's allow_sources."
            ) from None


def require_storable(name: str, entry: Mapping[str, Any], keeps_secrets: bool) -> None:
    if not keeps_secrets and documents.take_private(copy.deepcopy(dict(entry))):
        raise Forbidden(
            f"{name} has variables that may be secret, and others may read a store on S3. Set "
            "REHOST_STATE_KEY before Ray starts, so that they are encrypted, or use `from_env`."
        )


def require_allowed_endpoint(
    endpoint: Endpoint, earlier: Endpoint | None, prefixes: Sequence[str]
) -> None:
    require_enabled(prefixes)
    for address in set(_of_endpoint(endpoint)) - set(_of_endpoint(earlier) if earlier else ()):
        allowed_source(address, prefixes)


def _of_model(args: ModelArgs) -> Iterator[str]:
    """The addresses, other than its source, that a model's settings make the server open."""
    yield from filter(None, [args.script, *args.allow_inputs, *args.cortex.mounts.values()])
    yield from (each.from_file for each in args.env.values() if isinstance(each, FromFile))
    if args.python and "/" in args.python:
        yield args.python
    if isinstance(args.requirements, list):
        yield from addresses.in_requirements(args.requirements)


def _of_variables(args: ModelArgs) -> set[tuple[str, str]]:
    values = {}
    for name, value in args.env.items():
        with suppress(ConfigError):  # A missing secret is reported when the model loads.
            values[name] = value if isinstance(value, str) else value.read(name)
    return addresses.in_variables(values)


def _of_endpoint(endpoint: Endpoint) -> Iterator[str]:
    if endpoint.capture:
        yield endpoint.capture.destination
    if later := endpoint.asynchronous:
        yield from filter(None, [later.output, later.failure, *(later.inputs or ())])


def allowed_source(source: str, prefixes: Sequence[str]) -> str:
    """`source`, with links resolved, if it lies under one of the prefixes."""
    if not Address(source).is_local:
        if any(_is_below(source, prefix) for prefix in prefixes if not Address(prefix).is_local):
            return source
    elif os.path.isabs(source) and "\0" not in source:
        roots = [Path(prefix).resolve() for prefix in prefixes if Address(prefix).is_local]
        path = Path(source).resolve()
        if _stays_inside(path, roots, set()):
            return str(path)
    raise Forbidden(
        f"{source!r} is not under the ingress's allow_sources. A local path must also be absolute, "
        "and hold no link that leads out of them."
    )


def _is_below(address: str, prefix: str) -> bool:
    name = address.partition("@")[0] if Address(address).is_hub else address
    parts, allowed = name.split("/"), prefix.rstrip("/").split("/")
    return parts[: len(allowed)] == allowed and not {".", ".."} & set(address.split("/"))


def _stays_inside(path: Path, roots: Sequence[Path], seen: set[Path]) -> bool:
    if not any(path.is_relative_to(root) for root in roots):
        return False
    if path in seen:
        return True
    seen.add(path)
    links = (
        Path(folder, name)
        for folder, folders, files in os.walk(path)
        for name in (*folders, *files)
        if Path(folder, name).is_symlink()
    )
    return all(_stays_inside(Path(os.path.realpath(link)), roots, seen) for link in links)
