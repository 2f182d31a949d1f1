"""A replica's own copy of a model's files, so that nothing its code does can reach the cache."""

import os
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from ...sources import cache, layout
from ...sources.workspace import views
from . import planner
from .archive import MODEL, SCRIPT
from .launch import Launch
from .planner import Fetched


class Snapshot:
    def __init__(self, model: Fetched, folder: Path) -> None:
        self._model, self._path = model, folder / "snapshot"
        self._copies: dict[Path, tuple[Path, int]] = {}  # each copy's original and time
        self._written: list[str] = []
        self._overlaid: list[str] = []
        archive = model.archive
        left_out = GitIgnoreSpec.from_lines(model.plan.recipe.files.left_out)
        self._copy_folder(archive.root, self._path / MODEL, left_out)
        if script := archive.script:
            self._copy_folder(
                script if script.is_dir() else script.parent, self._path / SCRIPT, None
            )

    def launch(
        self,
        name: str,
        threads: int,
        gpus: int = 0,
        job: dict[str, Any] | None = None,
        on_servers_python: bool = True,
    ) -> Launch:
        archive, script = self._model.archive, self._model.archive.script
        return Launch(
            plan=self._model.plan,
            name=name,
            threads=threads,
            gpus=int(gpus),
            job=job,
            on_servers_python=on_servers_python,
            cache=str(cache.folder().resolve()),
            snapshot=str(self._path),
            overlaid=self._overlaid,
            origin=str(archive.origin or archive.root),
            outside_script=script and (SCRIPT if script.is_dir() else f"{SCRIPT}/{script.name}"),
            named_file=archive.named_file,
            stepped_into=archive.stepped_into,
            env=archive.env,
            secrets=self._model.args.secrets(),
            private_values=planner.private_values(self._model.args),
        )

    def restore(self) -> list[str]:
        """Restore the files that workers changed through links, so that new workers load the same.

        Returns every file that was written to. The next worker needs its own copy of those.
        """
        for copy, (original, made_at) in list(self._copies.items()):
            if copy.stat().st_mtime_ns != made_at:
                copy.unlink()
                self._copy(original, copy)
                self._written.append(str(copy))
        return self._written

    def _copy_folder(self, folder: Path, target: Path, left_out: GitIgnoreSpec | None) -> None:
        target.mkdir(parents=True)
        entries, skipped = list(layout.below(folder)), set[str]()
        read_only, onnx_data = self._model.plan.recipe.files.read_only, set[os.DirEntry[str]]()
        if has_many := len(entries) > views.MAX_COPIED_COUNT:
            self._overlaid.append(target.name)
            onnx_data = views.onnx_data_among(entries)
        for entry in entries:
            name = views.relative(entry, folder)
            copy = f"{target}/{name}"
            if left_out and (
                os.path.dirname(name) in skipped or left_out.match_file(name + "/" * entry.is_dir())
            ):
                skipped.add(name)
            elif entry.is_dir():
                os.mkdir(copy)
            elif entry not in onnx_data and (
                read_only or (has_many and entry.stat().st_size <= views.ALWAYS_COPIED)
            ):
                views.link(entry.path, copy)
            else:
                self._copy(Path(entry), Path(copy))

    def _copy(self, original: Path, copy: Path) -> None:
        layout.copy_file(original, copy)
        # Back-dated, so that a write in the same tick of the clock still shows.
        made_at = copy.stat().st_mtime_ns - 10**9
        os.utime(copy, ns=(made_at, made_at))
        self._copies[copy] = original, copy.stat().st_mtime_ns
