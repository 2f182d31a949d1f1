"""Gets a model's source and script as folders of the cache, which nothing changes afterwards."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pathspec import GitIgnoreSpec

from ... import sources
from ...configs import Address, LoadError, ModelArgs
from ...sources import SourceError, layout
from .archive import Archive, Options
from .detection import registry


def archive(args: ModelArgs, version: str | None = None) -> tuple[Archive, str]:
    """The archive, and its version: the one that is asked for, or else the latest."""
    conventions, options = registry.conventions(), Options.of(args.model_dump())
    content = [marker.partition("/")[0] for marker in conventions.markers]
    of_source, _, of_script = (version or "").partition("@")[0].partition("+")
    source = _get(args, args.source, of_source, is_script=False)
    if source.is_file() and source.suffix.lower() not in conventions.project_files:
        source = source.parent  # One S3 object, which the old server put alone in its folder.
    found, script = sources.version(source), None
    if args.script:
        script = _get(args, args.script, of_script, is_script=True)
        found += f"+{sources.version(script)}"
        script = layout.unwrap(script, content) if script.is_dir() else script
    own = Path(args.source) if Address(args.source).is_local else None
    if source.is_file():
        return Archive(
            options, args.variables(), source.parent, script, source.name, own and own.parent
        ), found
    # A script from outside the archive expects the archive's top folder, so that is not unwrapped.
    root = source if script else layout.unwrap(source, content)
    steps = root.relative_to(source).parts
    origin = own.joinpath(*steps) if own and own.is_dir() else None
    return Archive(options, args.variables(), root, script, None, origin, steps), found


def _get(args: ModelArgs, address: str, version: str, is_script: bool) -> Path:
    conventions, env = registry.conventions(), args.variables()
    name = os.path.abspath(address) if Address(address).is_local else address
    file_name = Path(address).name
    if version and (kept := sources.fetch_version(name, version, env, conventions.hub_scripts)):
        is_one_file = file_name.lower().endswith(".py" if is_script else conventions.project_files)
        return kept / file_name if is_one_file and (kept / file_name).is_file() else kept
    try:
        max_bytes = int(args.max_unpacked_gb * 1e9)
        found = sources.fetch(address, env, max_bytes, conventions.hub_scripts)
    except SourceError as error:
        if not version:
            raise
        raise type(error)(f"This node has no copy of version {version}, and {error}") from None
    if found == Path(name) and found.is_dir():
        found = sources.keep(name, found, _not_ignored(found))
    elif found == Path(name):
        if not is_script and found.suffix.lower() not in conventions.project_files:
            raise LoadError(
                f"{address} is a single file. `source` takes the folder that holds the model, or a "
                ".tar.gz, .zip or .mar archive of it."
            )
        is_wanted = partial(_is_code_of, found) if is_script else _not_ignored(found.parent)
        found = sources.keep(name, found.parent, is_wanted) / found.name
    if version and sources.version(found) != version:
        raise LoadError(
            f"{address} has changed since the deploy, and this node has no copy of the version "
            f"that was deployed ({version}). Put that content back, or deploy the present content "
            "as a new revision."
        )
    return found


def _is_code_of(script: Path, path: Path) -> bool:
    """Whether to copy `path` with a single script. Of its siblings, only Python code is copied."""
    is_beside = path.parent == script.parent and path != script
    return not is_beside or path.suffix == ".py" or (path / "__init__.py").is_file()


def _not_ignored(folder: Path) -> Callable[[Path], bool]:
    conventions = registry.conventions()
    files = [folder / name for name in conventions.ignore_files if (folder / name).is_file()]
    ignored = GitIgnoreSpec.from_lines(
        line for file in files for line in file.read_text("utf-8-sig").splitlines()
    )

    def is_wanted(path: Path) -> bool:
        if path in files or (
            path.parent == folder and path.suffix.lower() in conventions.project_files
        ):
            return True
        return not ignored.match_file(f"{path.relative_to(folder)}{'/' if path.is_dir() else ''}")

    return is_wanted
