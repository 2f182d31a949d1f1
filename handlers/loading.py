"""Carries out a plan. It takes over the process: variables, working directory, import path."""

import logging
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from ..configs import LoadError
from ..sources import cache, environment, layout
from ..sources.requirements import without_credentials
from ..sources.workspace import Workspace
from . import registry, secrets, usercode
from .contract import Archive, Placement
from .interface import Handler
from .planning import Plan

log = logging.getLogger("rehost")


@dataclass(frozen=True)
class Loaded:
    handler: Handler
    description: dict[str, Any]
    workspace: Workspace


def load(plan: Plan, placement: Placement) -> Loaded:
    secrets.register(plan.args.secrets())
    log.info("Contract %s, because %s.", plan.contract.name, plan.reason)
    for warning in plan.facts.get("warnings", ()):
        log.warning("%s", warning)
    if environment.is_active():
        cache.hold(Path(sys.prefix))
    elif plan.pins.unmet:
        # The worker's launcher failed to build it. This says why, or builds it for the next try.
        environment.python_for(plan.pins, plan.archive.env)
        raise LoadError("The model's requirements are installed, but this process predates them.")
    plan.require_runtime()
    overruled = [without_credentials(pin) for pin in plan.pins.overruled]
    if overruled:
        log.warning(
            "Ray or rehost needs the installed version, so ignoring %s.", ", ".join(overruled)
        )
    workspace = Workspace()
    try:
        archive = _private_copy(plan, workspace)
        _take_over_process(archive, placement)
        handler = plan.contract.load(archive, placement, workspace)
    except BaseException as error:
        if not isinstance(error, LoadError) or error.__cause__:
            log.error("Loading failed.", exc_info=error)
        message = usercode.explain(error, workspace.path)
        workspace.remove()
        raise LoadError(secrets.hidden(message)) from None
    description = {
        "contract": plan.contract.name,
        "contractReason": plan.reason,
        "device": placement.device,
        "batching": handler.batching,
        **handler.describe(),
        **({"ignoredPins": overruled} if overruled else {}),
    }
    for key, value in list(description.items())[2:]:
        log.info("%s: %s", key, value)
    return Loaded(handler, description, workspace)


def _private_copy(plan: Plan, workspace: Workspace) -> Archive:
    archive = plan.archive
    root = workspace.path / "model"
    workspace.fixed_paths = {plan.contract.fixed_path: root}
    # Before /tmp joins them: a variable's path there is one that the operator means.
    env = {name: workspace.rewrite(value) for name, value in archive.env.items()}
    if plan.contract.private_tmp:
        workspace.fixed_paths["/tmp"] = workspace.path / "tmp"
        workspace.fixed_paths["/tmp"].mkdir()
    workspace.mirror(layout.entries(archive.root), root, plan.contract.leaves_out(archive))
    script = archive.script
    if script and script.is_dir():
        script = workspace.mirror(layout.entries(script), workspace.path / "script")
    elif script:
        beside = [path for path in layout.entries(script.parent) if _is_code(path)]
        script = workspace.mirror({script, *beside}, workspace.path / "script") / script.name
    return replace(archive, root=root, script=script, env=env, origin=archive.root)


def _is_code(path: Path) -> bool:
    return path.suffix == ".py" or (path / "__init__.py").is_file()


def _take_over_process(archive: Archive, placement: Placement) -> None:
    # Ray ties math threads to `num_cpus`, which is 0 for a model that may use every core.
    os.environ["OMP_NUM_THREADS"] = str(placement.threads)
    # By default an idle math thread spins for milliseconds, on a core that others need.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reports home by default.
    # Ray assigns devices. A variable copied from the old endpoint must not undo that.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0") if placement.gpu else ""
    os.environ.update(archive.env, CUDA_VISIBLE_DEVICES=visible)
    if (threads := os.environ["OMP_NUM_THREADS"]).isdigit():
        threadpool_limits(max(int(threads), 1))
    os.chdir(archive.root)
    # Started from rehost's checkout, its top folders would shadow a script's `configs` folder.
    checkout = Path(__file__).resolve().parents[1]
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != checkout]
    # Scripts that are also training scripts parse the command line on import.
    del sys.argv[1:]
    for contract in registry.contracts().values():
        contract.prepare_imports()


def memory() -> dict[str, int]:
    """What this process holds now. Ray does not enforce a share of a GPU, so it is worth seeing."""
    figures = {}
    with suppress(OSError, IndexError):
        # The proportional size: the resident one counts weights again for each mapping of them.
        found = re.findall(r"^Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.M)
        figures["memoryMb"] = int(found[0]) >> 10
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        figures["gpuMemoryMb"] = torch.cuda.memory_reserved() >> 20
    return figures
