"""Finds the addresses outside the archive that a model's variables and requirements refer to."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath

from ...configs import Address
from .detection import registry

# These variables choose where a source or a package comes from, or make Python load other code.
_LISTS_OF_PLACES = re.compile(
    r"AWS_ENDPOINT_URL(_S3)?|HF_ENDPOINT|PIP_(INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|CONSTRAINT)"
    r"|UV_(INDEX|DEFAULT_INDEX|INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|(BUILD_)?CONSTRAINT|OVERRIDE)"
    r"|(PIP|UV|AWS)_CONFIG_FILE"
)
_SEARCH_PATHS = ("PYTHONPATH", "PYTHONHOME", "LD_PRELOAD")
_URL = re.compile(r"(?<![\w+])[\w+]+://\S+")


def in_variables(env: Mapping[str, str]) -> set[tuple[str, str]]:
    """Pairs of a variable's name and an address."""
    found = {pair for read in registry.conventions().read_addresses for pair in read(env)}
    for name, value in env.items():
        if name in _SEARCH_PATHS:
            found.update((name, each) for each in re.split(r"[:\s]", value) if is_outside(each))
        elif _LISTS_OF_PLACES.fullmatch(name):
            found.update((name, each) for each in _in_text(value))
    return found


def in_requirements(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        yield from _in_text(re.sub(r"(?m)^\s*-[a-z]", " ", line))  # As in -r/a/b.txt.


def is_outside(path: str) -> bool:
    """Whether a path leads outside the archive. It may be relative to the archive, or absolute."""
    parsed = PurePosixPath(path)
    if not Address(path).is_local or ".." in parsed.parts or "$" in path:
        return True
    inside = registry.conventions().archive_folders
    return parsed.is_absolute() and not any(map(parsed.is_relative_to, inside))


def _in_text(text: str) -> Iterator[str]:
    """Find the outside addresses in `text`.

    Credentials are removed from URLs, since neither an allowed prefix nor an error should hold
    them.
    """
    urls = [url for word in re.split(r"[\s,]+", text) for url in _URL.findall(word)]
    words = [re.sub(r"://[^/?#\\]*@", "://", url).removeprefix("file://") for url in urls]
    words += re.split(r"[\s,;=@'\"]+|file:", _URL.sub(" ", text))
    return filter(is_outside, words)
