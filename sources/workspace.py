"""A replica's private, writable view of shared folders, made without copying the weights."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from . import cache
from .errors import SourceError
from .layout import entries, is_litter

# Small files are copied, so that any library may overwrite them. The rest are linked.
MAX_COPIED_FILE = 4 << 20
MAX_COPIED_TOTAL = 256 << 20


class Workspace:
    def __init__(self) -> None:
        home = cache.folder("work")
        with cache.locked(home):
            cache.remove_unused(home)
            self.path = Path(tempfile.mkdtemp(dir=home)).resolve()
            cache.hold(self.path)
        self.fixed_paths: dict[str, Path] = {}
        self._copied = 0
        self._links: set[str] = set()
        self._watching = False

    def mirror(
        self,
        paths: Iterable[Path],
        target: Path,
        leaves_out: Callable[[str], bool] = lambda relative: False,
    ) -> Path:
        """Reproduces `paths` in `target`, with fixed paths rewritten in Python files."""

        def copy(paths: Iterable[Path], folder: Path, ancestors: frozenset[Path]) -> None:
            folder.mkdir(parents=True, exist_ok=True)
            for path in paths:
                real, place = path.resolve(), folder / path.name
                relative = place.relative_to(target).as_posix() + "/" * path.is_dir()
                if is_litter(path.name) or real in ancestors or leaves_out(relative):
                    continue
                if path.is_dir():
                    copy(entries(path), place, ancestors | {real})
                elif path.is_file():
                    self._mirror_file(real, place)

        copy(paths, target, frozenset({self.path.parent}))
        if self._links and not self._watching:
            self._watching = True
            sys.addaudithook(self._copy_before_write)
        return target

    def rewrite(self, text: str) -> str:
        if not any(fixed in text for fixed in self.fixed_paths):
            return text
        # The path lands inside string literals, where such characters would be code.
        if re.search(r"""['"\\{}%\s]""", str(self.path)):
            raise SourceError(
                f"{' and '.join(self.fixed_paths)} cannot be replaced by a folder in {self.path}. "
                "Set REHOST_CACHE to a path without spaces, quotes, braces or percent signs."
            )
        # In one pass, since a replacement may itself start with a fixed path.
        choices = "|".join(map(re.escape, self.fixed_paths))
        whole_path = rf"(?:(?<![\w./])|(?<=://))(?:{choices})(?![\w-]|\.\w)"
        return re.sub(whole_path, lambda found: str(self.fixed_paths[found[0]]), text)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _mirror_file(self, original: Path, copy: Path) -> None:
        size = original.stat().st_size
        if copy.suffix == ".py":
            text = original.read_bytes().decode(errors="surrogateescape")
            copy.write_bytes(self.rewrite(text).encode(errors="surrogateescape"))
        elif size <= MAX_COPIED_FILE and self._copied + size <= MAX_COPIED_TOTAL:
            self._copied += size
            shutil.copyfile(original, copy)
        else:
            copy.symlink_to(original)
            self._links.add(str(copy))
            return
        copy.chmod(original.stat().st_mode & 0o777 | 0o600)

    def _copy_before_write(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Swaps a link for a copy when Python is about to write through it."""
        if event != "open" or not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if isinstance(arguments[0], int):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if path in self._links and os.path.islink(path):
            self._links.discard(path)
            original = os.readlink(path)
            os.unlink(path)
            if not arguments[2] & os.O_TRUNC:
                shutil.copyfile(original, path)
