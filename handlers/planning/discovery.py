"""Finds the models in a folder or under an S3 prefix, by what the contracts look for."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ...configs import Address, LoadError, ModelArgs
from ...sources import layout, places
from ...sources.fetching import archives
from . import fetching, planner
from .archive import Archive, Options
from .detection import families, registry

_DOCUMENTS = (".md", ".txt", ".json", ".jsonl", ".csv", ".log")


def addresses(args: ModelArgs) -> list[str]:
    """Return the models' addresses. If there are none, return the source, so planning says why."""
    if Address(args.source).is_s3:
        return _on_s3(args) or [args.source]
    folder = Path(args.source)
    if not folder.is_dir():
        return [args.source]
    found = list(_recognised(folder, args))
    if found and found != [folder]:
        # Include sibling folders that look like broken models, so that their errors are reported.
        harmless = _DOCUMENTS + registry.conventions().other_archives
        found += [
            path
            for path in _visible(folder)
            if path.is_dir()
            and not any(each.is_relative_to(path) for each in found)
            and any(not file.name.endswith(harmless) for file in layout.files(path))
            and not Path(args.script or "/").is_relative_to(path)
        ]
    return sorted(map(str, found)) or [args.source]


def archives_in(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_file() and _is_archive(path.name)]


def _recognised(folder: Path, args: ModelArgs, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        return
    if not _holds_models(folder) and (_is_model(folder) or _has_named_script(folder, args)):
        yield folder
        return
    yield from archives_in(folder)
    for path in filter(Path.is_dir, _visible(folder)):
        if not Path(args.script or "/").is_relative_to(path):
            yield from _recognised(path, args, (*above, folder.resolve()))


def _holds_models(folder: Path) -> bool:
    """A stray script or weights file beside archives does not make their folder a model."""
    conventions = registry.conventions()
    if any((folder / name).is_dir() for name in conventions.markers if name.endswith("/")):
        return False
    return any(path.name.endswith(conventions.model_archives) for path in layout.files(folder))


def _is_detected(folder: Path) -> bool:
    with suppress(LoadError):
        return bool(registry.detected(_as_archive(folder)))
    return False


def _as_archive(folder: Path) -> Archive:
    return Archive(Options.of(ModelArgs(source=str(folder)).model_dump()), {}, folder)


def _is_model(folder: Path) -> bool:
    archive = _as_archive(folder)
    if families.is_at_top(archive) or _is_detected(folder):
        return True
    # A fallback match may come from a subfolder, which may be one of several models.
    below = [path for path in _visible(folder) if path.is_dir() and not path.is_symlink()]
    if registry.advice(archive):
        return not any(_is_detected(each) or registry.fallback(_as_archive(each)) for each in below)
    return bool(registry.fallback(archive)) and (len(below) == 1 or not any(map(_is_model, below)))


def _has_named_script(folder: Path, args: ModelArgs) -> bool:
    """Whether the variables name a script that this folder has."""
    options = Options.of(args.model_dump())
    find = registry.conventions().find_script
    with suppress(LoadError):
        return bool(find and find(Archive(options, args.variables(), folder)))
    return False


def code_beside(args: ModelArgs) -> str | None:
    """Return the address of a training job's script, if the model's own archive has none."""
    conventions = registry.conventions()
    if args.script or not args.source.endswith(conventions.model_archives):
        return None
    with suppress(LoadError):
        own, _ = fetching.archive(planner.with_fetch_settings(args))
        if own.script or any(path.suffix == ".py" for path in layout.files(own.root)):
            return None
    for ending, other in conventions.code_beside:
        # The ending must lie within the bucket, since another bucket may be someone else's.
        if not Address(args.source).key.endswith(ending):
            continue
        address = args.source.removesuffix(ending) + other
        with suppress(LoadError):
            found, _ = fetching.archive(args.model_copy(update={"script": address}))
            if conventions.find_script and conventions.find_script(found):
                return address
    return None


def _on_s3(args: ModelArgs) -> list[str]:
    markers = registry.conventions().markers  # Only names can be read without a download.
    try:
        bucket, key = places.of_file(args.source, planner.with_fetch_settings(args).variables())
        prefix = f"{key.rstrip('/')}/".lstrip("/")
        keys = [] if bucket.find(key) else [each.key for each in bucket.entries(prefix)]
    except LoadError:
        return []
    below = [key.removeprefix(prefix) for key in keys if not layout.is_litter(key)]
    if any(path.startswith(markers) for path in below):
        return []
    unpacked = {p.partition("/")[0] for p in below if p.partition("/")[2].startswith(markers)}
    packed = [
        p
        for p in below
        if _is_archive(PurePosixPath(p).name) and p.partition("/")[0] not in unpacked
    ]
    return [bucket.address(prefix + path) for path in sorted([*unpacked, *packed])]


def _visible(folder: Path) -> list[Path]:
    return [path for path in layout.entries(folder) if not path.name.startswith(".")]


def _is_archive(name: str) -> bool:
    return (
        name.lower().endswith(archives.SUFFIXES)
        and name not in registry.conventions().other_archives
    )
