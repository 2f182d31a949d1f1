from __future__ import annotations

import os
from pathlib import Path

from ....configs import LoadError
from ....sources.workspace.views import Workspace
from ...interface import Handler
from ...planning.archive import Archive
from ...worker import usercode
from ...worker.placement import Placement
from ..container.handler import ScriptHandler
from ..container.process import enter_container


def load(
    archive: Archive, script: Path | None, placement: Placement, workspace: Workspace
) -> Handler:
    # Elastic Inference only made a model quicker. Scripts test for it, and would then call a
    # function that only Amazon's build has.
    os.environ.pop("SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT", None)
    if "OMP_NUM_THREADS" not in archive.env and archive.options.cpus is None:
        os.environ["OMP_NUM_THREADS"] = "1"
    from .defaults import MxnetDefaults, mx  # MXNet reads its variables as it is imported.

    if placement.gpu and not mx.context.num_gpus():
        raise LoadError("This build of MXNet cannot use a GPU. Set `gpus: 0`.")
    enter_container(archive, script, placement)
    defaults = MxnetDefaults(archive, placement)
    return ScriptHandler(script and usercode.import_file(script), defaults, archive, placement)
