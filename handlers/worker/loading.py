"""Carries out a plan. It takes over the process: variables, working directory, import path."""

from __future__ import annotations

import logging
import os
import platform
import re
import tempfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from ...configs import LoadError
from ...sources import layout
from ...sources.compat import is_relative_to
from ...sources.workspace import mounts
from ...sources.workspace.fixed_paths import TMP, FixedPaths
from ...sources.workspace.views import Workspace
from .. import secrets
from ..interface import Handler
from ..jobs import Jobs
from ..metrics import Metrics
from ..planning.archive import MODEL, Archive, Options
from ..planning.launch import SHARED_FOLDER_VARIABLE, Launch
from . import device, imports, in_flight, repairs, usercode
from .placement import LoadInputs, Placement

log = logging.getLogger("rehost")


def mount(launch: Launch, folder: Path) -> str | None:
    """Gives the process its container's folders. Returns why the node cannot, or None."""
    hidden: set[str] = set()
    if not launch.plan.recipe.files.keeps_tmp_content:
        for path in layout.files(Path(launch.snapshot)):
            if path.suffix == ".py":
                hidden.update(re.findall(r"/tmp/(\w[\w.@+-]*)", path.read_text(errors="replace")))
    overlaid = [Path(launch.snapshot, part) for part in launch.overlaid]
    return mounts.enter(folder, _places(launch, folder), Path(launch.cache), hidden, overlaid)


def load(
    launch: Launch,
    folder: Path,
    metrics: Metrics,
    jobs: Jobs,
    not_mounted: str | None = "the model is not in a worker process",
) -> Handler:
    """Loads the model from a private copy of its files, which it makes in `folder`.

    `not_mounted` is what `mount` returned.
    """
    secrets.register(launch.secrets, launch.private_values)
    plan, recipe = launch.plan, launch.plan.recipe
    placement = Placement(launch.name, launch.threads, launch.gpus, metrics, jobs, launch.job)
    if launch.first_gpu:  # List this worker's GPU first, so that it is the default device.
        visible, first = os.environ["CUDA_VISIBLE_DEVICES"].split(","), launch.first_gpu
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[first:] + visible[:first])
    places = _places(launch, folder)
    root = folder / MODEL if not_mounted else _as_mounted(folder / MODEL, places)
    handler, reasons = None, []
    try:
        archive, workspace = _move_in(launch, folder, not_mounted)
        in_flight.options = archive.options
        script = archive.located(recipe.script)
        given = LoadInputs(archive, script, placement, workspace, recipe.parsed)
        loader = import_module(f"..contracts.{recipe.loader}", __package__)
        with repairs.loading(plan, archive), imports.rarely_collecting():
            handler = loader.load(given)
        if archive.options.precision != "float32" and "precision" not in handler.describe():
            raise LoadError(
                "`precision` is for transformers models, and none was found. Remove it."
            )
    except BaseException as error:
        if not isinstance(error, LoadError) or error.__cause__:
            log.error("Loading failed.", exc_info=error)
        reasons.append(usercode.explain(error, root.parent, launch.on_servers_python))
    # A GPU that cannot be used comes first, since it also explains a load that failed.
    may_use_it_later = bool(reasons or recipe.script or (handler and handler.starts_a_program))
    if launch.gpu and (problem := device.verify(may_use_it_later)):
        reasons.insert(0, problem)
    if reasons or handler is None:
        raise LoadError(secrets.hidden(" Loading also failed: ".join(reasons)))
    return handler


def describe(launch: Launch, handler: Handler) -> dict[str, Any]:
    return {
        "version": launch.plan.version,
        "contract": launch.plan.contract,
        "contractReason": launch.plan.reason,
        "python": platform.python_version(),
        "device": Placement(launch.name, launch.threads, launch.gpus).device,
        "batching": handler.batching,
        **handler.describe(),
    }


def _places(launch: Launch, folder: Path) -> dict[str, Path]:
    fixed_paths = launch.plan.recipe.fixed_paths
    return {fixed: Path(os.path.normpath(folder / place)) for fixed, place in fixed_paths.items()}


def _as_mounted(path: Path, places: dict[str, Path]) -> Path:
    """Return the path as it was in the container, since a script may compare it with that name."""
    for fixed, place in sorted(places.items(), key=lambda pair: -len(pair[1].parts)):
        if is_relative_to(path, place):
            return fixed / path.relative_to(place)
    return path


def _move_in(launch: Launch, folder: Path, not_mounted: str | None) -> tuple[Archive, Workspace]:
    os.environ[SHARED_FOLDER_VARIABLE] = os.path.dirname(launch.snapshot)
    places, root = _places(launch, folder), folder / MODEL
    script = folder / launch.outside_script if launch.outside_script else None
    if not_mounted:
        tmp = folder / "tmp"
        tmp.mkdir(parents=True)
        keeps_tmp_content = launch.plan.recipe.files.keeps_tmp_content
        fixed_paths = FixedPaths({**places, TMP: tmp}, not_mounted, keeps_tmp_content)
    else:
        tmp, fixed_paths = Path(TMP), FixedPaths({})
        root, script = _as_mounted(root, places), script and _as_mounted(script, places)
    archive = Archive(
        Options.of(launch.plan.settings),
        launch.env,
        root,
        script,
        launch.named_file,
        Path(launch.origin),
        tuple(launch.stepped_into),
        tuple(launch.plan.image_version),
    )
    workspace = Workspace(folder, fixed_paths, launch.written)
    for part in Path(launch.snapshot).iterdir():
        if not_mounted or part.name not in launch.overlaid:
            workspace.mirror(part, folder / part.name)
    env = dict(launch.env)
    if env.get("TMPDIR", TMP).rstrip("/") == TMP:
        env.pop("TMPDIR", None)
        os.environ["TMPDIR"] = str(tmp)
    env = {name: fixed_paths.in_text(value, f"`env.{name}`") for name, value in env.items()}
    os.environ.update({name: value for name, value in env.items() if value != launch.env[name]})
    tempfile.tempdir = None  # Makes it read the variable again.
    os.chdir(root)
    return replace(archive, env=env), workspace
