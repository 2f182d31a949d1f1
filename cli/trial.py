"""Loads one model in a process of its own, as a replica would."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..configs import LoadError, ModelArgs
from ..handlers import launch, loading, planning, secrets
from ..handlers.contract import Placement
from ..sources import environment


def load(args: ModelArgs, plan: planning.Plan) -> dict[str, Any]:
    """The loaded model's description. Raises `LoadError` with the reason that it did not load."""
    environment.python_for(plan.pins, plan.archive.env)
    python = launch.COMMAND if plan.pins.unmet else [sys.executable]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        report = Path(folder, "report")
        process = subprocess.Popen(
            [*python, "-P", "-m", __name__, report],
            env=os.environ | launch.variables(args),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(plan.args.load_timeout_s)
        except subprocess.TimeoutExpired:
            limit = plan.args.load_timeout_s
            raise LoadError(f"Loading took longer than load_timeout_s ({limit:g} s).") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if not report.exists():
            log.seek(max(log.seek(0, os.SEEK_END) - 20_000, 0))
            last = " ".join(secrets.hidden(log.read().decode(errors="replace"))[-300:].split())
            raise LoadError(f"The process died while loading, with status {status}. {last}".strip())
        outcome = json.loads(report.read_text())
    if "error" in outcome:
        raise LoadError(outcome["error"])
    return outcome


def _load_here() -> dict[str, Any]:
    started = time.monotonic()
    try:
        plan = planning.plan(launch.given_args())
        placement = Placement("check", os.cpu_count() or 1, bool(plan.args.gpus_per_replica))
        loaded = loading.load(plan, placement)
    except LoadError as error:
        return {"error": str(error)}
    figures = {**loading.memory(), "loadSeconds": round(time.monotonic() - started, 1)}
    loaded.handler.close()
    loaded.workspace.remove()
    return loaded.description | figures


if __name__ == "__main__":
    target = Path(sys.argv[1])  # Loading clears the command line.
    target.write_text(json.dumps(_load_here()))
    os._exit(0)  # A script's own threads must not keep the check waiting.
