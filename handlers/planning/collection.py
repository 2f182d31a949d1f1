"""The source of a `multi_model`: a folder or prefix of archives, each a model of its own."""

import os
from contextlib import suppress
from pathlib import Path

from ...configs import Address, LoadError, ModelArgs
from ...sources import places
from ...sources.errors import Missing
from ...sources.fetching import archives
from . import planner
from .detection import registry

_MAX_KEY_BYTES = 1024  # S3's limit


def first(args: ModelArgs) -> str | None:
    """Return the name of one archive in the source. Raises `LoadError` if it is no collection."""
    if args.source.lower().endswith(archives.SUFFIXES) or not (
        Address(args.source).is_s3 or os.path.isdir(args.source)
    ):
        raise LoadError(
            f"With multi_model, `source` is a folder or an S3 prefix of archives, and "
            f"{args.source} is neither."
        )
    names = (entry.key for entry in _place(args).entries())
    return next((name for name in names if name.lower().endswith(archives.SUFFIXES)), None)


def name_of(target: str) -> str | None:
    """The archive that a header names, or None if the collection cannot hold such a name."""
    with suppress(UnicodeError):
        target = target.encode("latin-1").decode()
    name = target.lstrip("/")
    is_possible = len(name.encode()) <= _MAX_KEY_BYTES and "\0" not in name
    return name if is_possible and places.stays_inside(name) else None


def member(args: ModelArgs, name: str) -> ModelArgs:
    """The settings of one archive. Raises `Missing`."""
    place = _place(args)
    address = place.address(name)
    is_absent = place.is_local and not (
        os.path.exists(address)  # False too for a name that is too long for the file system.
        and Path(address).resolve().is_relative_to(Path(args.source).resolve())
    )
    if is_absent or not place.find(name):
        raise Missing(f"{args.source} holds no archive {name[:200]!r}.")
    defaults = {"workers": 1, "env": dict(registry.conventions().multi_model_variables)}
    return args.with_defaults(defaults).model_copy(update={"source": address, "multi_model": None})


def _place(args: ModelArgs) -> places.Place:
    return places.at(args.source, planner.with_fetch_settings(args).variables())
