"""Brings a model from the Hub into a worker's folder.

The download runs on the server's Python, since an image's own Hub client may be years older.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from .... import sources
from ....configs import Address, LoadError
from ....sources import cache, layout
from ....sources.workspace.views import Workspace, link
from ...planning.archive import Archive
from ...planning.launch import SERVER_PYTHON_VARIABLE, SHARED_FOLDER_VARIABLE
from ..container.variables import is_multi_model
from . import settings


def model_dir(archive: Archive, workspace: Workspace, runs_code: bool) -> Path:
    """The folder of HF_MODEL_ID, or else the archive's, with weights that transformers can read."""
    name = "" if is_multi_model(archive.env) else archive.env.get("HF_MODEL_ID")
    copy = layout.copy_file if runs_code or settings.trusts_remote_code(archive.env) else link
    if name and Path(name).is_dir():  # As in HF_MODEL_ID=/opt/ml/model.
        return Path(name).absolute()
    if name:
        address = f"hf://{name}@{archive.env.get(sources.HUB_COMMIT_VARIABLE, '')}"
        return workspace.mirror(_replicas_copy(address, copy), workspace.path / "hub")
    if archive.from_hub and archive.origin and _needs_pickles():
        address = f"hf://{Address(archive.options.source).repository}@{archive.origin.name}"
        for path in _replicas_copy(address, copy).glob("pytorch_model*"):
            if not (archive.root / path.name).exists():
                link(path, archive.root / path.name)
    return archive.root


def _needs_pickles() -> bool:
    return settings.transformers_version() < (4, 30)


def _replicas_copy(address: str, copy: Callable[[Path, Path], object]) -> Path:
    """The first worker makes it for all, since a script must not write to the Hub's cache."""
    shared = Path(os.environ[SHARED_FOLDER_VARIABLE], "hub")
    shared.mkdir(exist_ok=True)
    with cache.locked(shared):
        if not (shared / "whole").exists():
            command = [os.environ[SERVER_PYTHON_VARIABLE], "-Pm", __name__, address]
            run = subprocess.run(command + ["pickles"] * _needs_pickles(), stdout=subprocess.PIPE)
            said = run.stdout.decode().strip()
            if run.returncode:
                raise LoadError(said or f"{address} cannot be fetched. The log has the cause.")
            partial = tempfile.mkdtemp(dir=shared)
            shutil.copytree(
                said,
                partial,
                copy_function=lambda *paths: copy(*map(Path, paths)),
                dirs_exist_ok=True,
            )
            os.rename(partial, shared / "whole")
    return shared / "whole"


if __name__ == "__main__":
    from ....sources.fetching.hub import PICKLES_VARIABLE

    variables = {**os.environ, PICKLES_VARIABLE: "".join(sys.argv[2:])}
    try:
        print(sources.fetch(sys.argv[1].rstrip("@"), variables, 0, settings.HUB_SCRIPTS))
    except LoadError as error:
        print(error)
        sys.exit(1)
