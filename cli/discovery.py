"""From what was typed to the settings of each model that it holds."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from ..configs import LoadError, ModelArgs
from ..handlers import registry, secrets
from ..handlers.contract import Archive
from ..sources import archives, layout
from .output import Unable, note

# A training job leaves these beside its model.tar.gz.
_NOT_MODELS = ("sourcedir.tar.gz", "output.tar.gz")
_SIGNS = ("code/", "config.json", "cortex.yaml", "inference.py", "MAR-INF/")
_DOCUMENTS = (".md", ".txt", ".json", ".jsonl", ".csv", ".log")


def models(sources: Sequence[str], env: Sequence[str], script: str | None) -> list[ModelArgs]:
    given = {"env": dict(map(_variable, env)), "script": script}
    shared = {key: value for key, value in given.items() if value}
    found: dict[str, ModelArgs] = {}
    for source in sources:
        args = ModelArgs.parse({"source": source, **shared}).anchored(Path.cwd())
        args.variables()
        secrets.register(args.secrets())
        for address in _addresses(args):
            if address != args.script or address == args.source:
                found[address] = args.model_copy(update={"source": address})
    return list(found.values())


def _variable(text: str) -> tuple[str, str | dict[str, str]]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[\w.-]+", name):
        raise Unable("--env takes NAME=VALUE, or NAME alone for a secret in the environment.")
    return name, value if equals else {"from_env": name}


def _addresses(args: ModelArgs) -> list[str]:
    """Where no model is found this gives the source itself, whose check then says why."""
    if args.source.startswith("s3://"):
        return _on_s3(args) or [args.source]
    if not os.path.isdir(args.source):
        return [args.source]
    folder = Path(args.source)
    found = list(_recognised(folder, args.script))
    if found == [folder] and (packed := [p.name for p in _visible(folder) if _is_archive(p.name)]):
        note(f"{folder} is taken as one model. If {', '.join(packed[:3])} are models, name them.")
    elif found and found != [folder]:
        # A neighbour that looks like a model gone wrong must not drop out unnoticed.
        found += [
            path
            for path in _visible(folder)
            if path.is_dir()
            and not any(each.is_relative_to(path) for each in found)
            and any(not file.name.endswith(_DOCUMENTS + _NOT_MODELS) for file in layout.files(path))
            and not Path(args.script or "/").is_relative_to(path)
        ]
    return sorted(map(str, found)) or [args.source]


def _recognised(folder: Path, script: str | None, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        return
    paths = _visible(folder)
    # A stray script or weights file beside archives does not make their folder a model.
    holds_models = not (folder / "code").is_dir() and any(
        map(_is_packed_model, layout.files(folder))
    )
    if not holds_models and _is_model(folder):
        yield folder
        return
    yield from (path for path in paths if path.is_file() and _is_archive(path.name))
    for path in filter(Path.is_dir, paths):
        if not Path(script or "/").is_relative_to(path):
            yield from _recognised(path, script, (*above, folder.resolve()))


def _is_packed_model(path: Path) -> bool:
    """Surer than `_is_archive`, since a model's own folder may hold data that is packed."""
    return path.name.endswith(("model.tar.gz", ".mar"))


def _is_model(folder: Path) -> bool:
    try:
        registry.detect(Archive(ModelArgs(source=str(folder)), {}, folder))
    except LoadError:
        return False
    return True


def _on_s3(args: ModelArgs) -> list[str]:
    from ..sources import s3

    name, key = s3.split(args.source)
    prefix = f"{key.rstrip('/')}/".lstrip("/")
    try:
        bucket = s3.Bucket(name, args.variables())
        keys = [] if bucket.find(key) else [each.key for each in bucket.objects(prefix)]
    except LoadError:
        return []
    below = [key.removeprefix(prefix) for key in keys if not layout.is_litter(key)]
    if any(path.startswith(_SIGNS) for path in below):
        return []
    unpacked = {p.partition("/")[0] for p in below if p.partition("/")[2].startswith(_SIGNS)}
    packed = [
        p
        for p in below
        if _is_archive(PurePosixPath(p).name) and p.partition("/")[0] not in unpacked
    ]
    return [f"s3://{name}/{prefix}{path}" for path in sorted([*unpacked, *packed])]


def _visible(folder: Path) -> list[Path]:
    return [path for path in layout.entries(folder) if not path.name.startswith(".")]


def _is_archive(name: str) -> bool:
    return name.lower().endswith(archives.SUFFIXES) and name not in _NOT_MODELS
