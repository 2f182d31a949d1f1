"""Rewrites a container's fixed paths in a model's code and settings.

This is the fallback for a node that cannot mount those folders. On other nodes, a worker's
`FixedPaths` has no folders and changes nothing.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .. import layout
from ..errors import SourceError

log = logging.getLogger("rehost")

TMP = "/tmp"
REPLACE_TMP_VARIABLE = "REHOST_REPLACE_TMP"

_COMMENT_OR_STRING = re.compile(r"""#[^\n]*|("{3}|'{3}|"|')(?:\\.|[^\\])*?\1""", re.DOTALL)


class FixedPaths:
    def __init__(
        self, folders: Mapping[str, Path], not_mounted: str = "", keeps_tmp_content: bool = False
    ) -> None:
        """`not_mounted` says why the folders could not be mounted.

        With `keeps_tmp_content`, files in /tmp that the text names are copied to the private
        folder.
        """
        self._folders, self._not_mounted = folders, not_mounted
        self._keeps_tmp_content = keeps_tmp_content
        choices = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
        starts_a_path = r"(?:(?<![\w./~*)\]}])|(?<=://))"
        self._pattern = re.compile(rf"{starts_a_path}({choices})(?![\w-]|\.\w)([\w./@+-]*)")

    def in_text(self, text: str, name: str = "The model") -> str:
        # Replace in one pass, since a replacement may itself start with a fixed path.
        if not self._folders:
            return text
        return self._pattern.sub(lambda found: self._replacement(*found.groups(), name=name), text)

    def in_source(self, source: bytes, name: str = "A script") -> bytes:
        """Rewrite the paths in a Python file, but only inside its string literals."""
        if not any(fixed.encode() in source for fixed in self._folders):
            return source
        return os.fsencode(
            _COMMENT_OR_STRING.sub(
                lambda found: self.in_text(found[0], name) if found[1] else found[0],
                os.fsdecode(source),
            )
        )

    def _replacement(self, fixed: str, rest: str, name: str) -> str:
        folder = str(self._folders[fixed])
        # Text with /tmp may also be an S3 key, a route or a label, so the user must opt in.
        if fixed == TMP and os.environ.get(REPLACE_TMP_VARIABLE) != "1":
            raise SourceError(
                f"{name} names {fixed}{rest}, and this node cannot give a model its own /tmp: "
                f"{self._not_mounted}. If each text that has /tmp is a path on the machine, set "
                f"{REPLACE_TMP_VARIABLE}=1 in `env` or on the node, and rehost replaces them all."
            )
        # The path is inserted into string literals, where these characters have a special meaning.
        if re.search(r"""['"\\{}%\s]""", folder):
            raise SourceError(
                f"{fixed} cannot be replaced by {folder}. Set REHOST_CACHE to a path without "
                "spaces, quotes, braces or percent signs."
            )
        if fixed == TMP and self._keeps_tmp_content and rest.strip("/."):
            _copy_from_tmp(Path(fixed + rest), Path(folder))
        log.info("%s: %s is replaced by %s.", name, fixed, folder)
        return folder + rest


def _copy_from_tmp(named: Path, private: Path) -> None:
    """Copy the file or folder `named` into the private /tmp, creating its parent folders."""
    with suppress(PermissionError):  # Another user's files are not meant for this model.
        for path in [*reversed(named.parents), *layout.walk([named], frozenset(private.parents))]:
            copy = private / os.path.relpath(path, TMP)
            if path.is_dir():
                copy.mkdir(exist_ok=True)
            elif path.is_file() and not copy.exists():
                layout.copy_file(path, copy)
