"""Loads each model in a worker, as a replica would."""

import asyncio
import logging
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...configs import LoadError
from ...handlers.planning.planner import Fetched
from ...handlers.worker.placement import Placement
from .. import output
from . import needs
from .finding import Finding

_ABOUT_A_GPU = re.compile(r"cuda|gpu|nvidia", re.IGNORECASE)


def load_each(findings: Sequence[Finding]) -> None:
    """Load the models one at a time, since they may not fit in memory together."""
    output.with_progress("Loading", _try, [f for f in findings if f.model and not f.problems], 1)


def _try(finding: Finding) -> None:
    assert finding.model
    wanted = math.ceil(finding.model.args.gpus_per_replica)
    gpus = min(wanted, gpu_count()) if wanted else 0
    if wanted and not gpus:
        finding.warnings.append(
            "This machine has no GPU, so the model was tried on the CPU. Whether it loads on a GPU "
            "is not known."
        )
    try:
        loaded = finding.facts["loaded"] = load(finding.model, gpus)
    except LoadError as error:
        lacks_gpu = wanted and not gpus and _ABOUT_A_GPU.search(str(error))
        (finding.warnings if lacks_gpu else finding.problems).append(str(error))
    else:
        needs.settle(finding, loaded)


def gpu_count() -> int:
    """Count the usable GPUs, and set CUDA_VISIBLE_DEVICES for the workers as Ray would."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        present = len(list(Path("/dev").glob("nvidia[0-9]*")))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(present)))
    return len(re.findall(r"[^,]+", os.environ["CUDA_VISIBLE_DEVICES"].removeprefix("-1")))


def load(model: Fetched, gpus: int) -> dict[str, Any]:
    """The loaded model's description. Raises `LoadError` with the reason that it did not load."""
    # Silence the log, which would garble the progress bar. The report shows the outcome.
    logging.getLogger("rehost").addHandler(logging.NullHandler())
    return asyncio.run(_load(model.with_args(workers=1), gpus))


async def _load(model: Fetched, gpus: int) -> dict[str, Any]:
    from ...deployments.replica.model import RunningModel  # Its package imports Ray, which is slow.

    running = await RunningModel.start(
        model, Placement("check", len(os.sched_getaffinity(0)), gpus)
    )
    try:
        return await running.describe()
    finally:
        await running.close()
