"""Resolves a variable such as HF_MODEL_ID, which names a folder, Hub repository or S3 prefix.

A worker downloads with the server's Python, because its image's Hub client may be years older.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .... import sources
from ....configs import Address, LoadError
from ....sources import cache, layout
from ....sources.compat import is_relative_to
from ....sources.workspace.views import link
from ...planning.archive import Archive
from ...planning.launch import SERVER_PYTHON_VARIABLE, SHARED_FOLDER_VARIABLE
from ...worker.placement import LoadInputs
from .entry import MODEL_DIR
from .variables import is_multi_model

SCRIPTS = ("code/inference.py", "handler.py", "pipeline.py")


def config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """Read one of a model's JSON files. Return {} if it is missing or unreadable."""
    try:
        found = json.loads((folder / name).read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def require_weights(folder: Path, advice: str) -> None:
    """Refuse a folder that transformers cannot load. `advice` is shown if the config is missing."""
    if not config(folder) and (folder / "adapter_config.json").is_file():
        raise LoadError(
            "adapter_config.json shows that this is an adapter. Merge it into its base model "
            "with peft's merge_and_unload, and serve what that saves."
        )
    if "model_type" not in config(folder):
        raise LoadError(f"The model has no config.json with a model_type. {advice}")
    if not any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
        raise LoadError("The model has no .safetensors or .bin weights. Add them to its folder.")
    # transformers reads the first of these that it finds.
    for name in ("model.safetensors", "pytorch_model.bin"):
        shards = config(folder, f"{name}.index.json").get("weight_map")
        if (folder / name).is_file():
            return
        if isinstance(shards, dict):
            if missing := next(
                (s for s in shards.values() if not (folder / str(s)).is_file()), None
            ):
                raise LoadError(f"{name}.index.json lists {missing}, which is missing. Add it.")
            return


def addresses(env: Mapping[str, str], variable: str = "HF_MODEL_ID") -> Iterator[tuple[str, str]]:
    """Yield the address that `variable` makes rehost read, for `Conventions.read_addresses`."""
    from ...planning.addresses import is_outside  # Not importable on a worker's Python.

    name = env.get(variable, "")
    if is_outside(name):
        yield variable, name
    elif name and not name.startswith(("/", ".")):
        yield variable, f"hf://{name}"


def is_repository(archive: Archive, name: str | None) -> bool:
    """Whether `name` refers to a remote model that must be downloaded.

    On a multi-model endpoint it never does, because each archive holds its own model.
    """
    if not name or is_multi_model(archive.env):
        return False
    return not name.startswith(("/", ".")) and not (archive.root / name).is_dir()


def local(archive: Archive, name: str | None) -> Path:
    """The model's folder, for the server to read. Raises `LoadError` if it cannot be fetched."""
    if is_repository(archive, name):
        return _fetch(_address(archive, name), archive.env, archive.max_bytes)
    if not name or is_multi_model(archive.env):
        return archive.root
    path = Path(name)
    # A worker without mounts sees `archive.root` in place of /opt/ml/model.
    for top in (Path(MODEL_DIR), archive.root):
        path = path.relative_to(top) if is_relative_to(path, top) else path
    # If the variable names the archive's only folder, `root` already points inside that folder.
    return archive.root if path.parts == archive.stepped_into else archive.root / path


def pinned(archive: Archive, name: str | None) -> dict[str, Any]:
    """Return the settings that pin every replica to the repository's current commit."""
    # A rollback has set the variable already.
    if is_repository(archive, name) and sources.HUB_COMMIT_VARIABLE not in archive.env:
        with suppress(LoadError):  # Loading will hit the same failure and report it.
            return {"env": {sources.HUB_COMMIT_VARIABLE: sources.version(local(archive, name))}}
    return {}


def model_dir(
    given: LoadInputs, name: str | None, runs_code: bool = False, pickles: bool = False
) -> Path:
    """Return the model's folder in a worker. Without `name`, this is the archive's root."""
    archive, workspace = given.archive, given.workspace
    if not name or is_multi_model(archive.env):
        return archive.root
    if Path(name).is_dir():  # As in HF_MODEL_ID=/opt/ml/model.
        return Path(name).absolute()
    if not is_repository(archive, name) and (folder := local(archive, name)).is_dir():
        return folder
    shared = replicas_copy(_address(archive, name), runs_code, pickles)
    return workspace.mirror(shared, workspace.path / "hub")


def replicas_copy(address: str, runs_code: bool, pickles: bool) -> Path:
    """Return the replica's copy of a downloaded model, which its first worker makes for all.

    A copy is needed because a script must not write to the Hub's cache.
    """
    copy: Callable[[Path, Path], object] = layout.copy_file if runs_code else link
    shared = Path(os.environ[SHARED_FOLDER_VARIABLE], "hub")
    shared.mkdir(exist_ok=True)
    with cache.locked(shared):
        if not (shared / "whole").exists():
            command = [os.environ[SERVER_PYTHON_VARIABLE], "-Pm", __name__, address]
            run = subprocess.run(command + ["pickles"] * pickles, stdout=subprocess.PIPE)
            output = run.stdout.decode().strip()
            if run.returncode:
                raise LoadError(output or f"{address} cannot be fetched. The log has the cause.")
            partial = tempfile.mkdtemp(dir=shared)
            shutil.copytree(
                output,
                partial,
                copy_function=lambda *paths: copy(*map(Path, paths)),
                dirs_exist_ok=True,
            )
            os.rename(partial, shared / "whole")
    return shared / "whole"


def _fetch(address: str, env: Mapping[str, str], max_bytes: int) -> Path:
    """Download the model at its pinned version.

    A Hub address includes its commit. An S3 prefix does not, so its version is compared with the
    one that was deployed.
    """
    wanted = env.get(sources.HUB_COMMIT_VARIABLE) if Address(address).is_s3 else None
    cached = sources.fetch_version(address, wanted, env, SCRIPTS) if wanted else None
    found = cached or sources.fetch(address, env, max_bytes, SCRIPTS)
    if wanted and sources.version(found) != wanted:
        raise LoadError(
            f"{address} has changed since the deploy, and this node has no copy of version "
            f"{wanted}. Put that content back, or deploy again."
        )
    return found if found.is_dir() else found.parent


def _address(archive: Archive, name: str | None) -> str:
    if name and Address(name).is_s3:
        return name
    return f"hf://{name}@{archive.env.get(sources.HUB_COMMIT_VARIABLE, '')}".rstrip("@")


if __name__ == "__main__":
    from ....sources.fetching.hub import PICKLES_VARIABLE

    variables = {**os.environ, PICKLES_VARIABLE: "".join(sys.argv[2:])}
    try:
        print(_fetch(sys.argv[1], variables, sys.maxsize))  # Planning has checked the size.
    except LoadError as error:
        print(error)
        sys.exit(1)
