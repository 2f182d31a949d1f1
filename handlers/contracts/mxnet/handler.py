from __future__ import annotations

import os

from ....configs import LoadError
from ...interface import Handler
from ...worker.placement import LoadInputs
from ..container.handler import ScriptHandler
from ..container.process import enter_container


def load(given: LoadInputs) -> Handler:
    archive = given.archive
    # Elastic Inference affected only speed. Scripts test this variable, and if it is set they call
    # a function that only Amazon's build of MXNet has.
    os.environ.pop("SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT", None)
    if "OMP_NUM_THREADS" not in archive.env and archive.options.cpus is None:
        os.environ["OMP_NUM_THREADS"] = "1"
    from .defaults import MxnetDefaults, mx  # MXNet reads its environment variables on import.

    if given.placement.gpu and not mx.context.num_gpus():
        raise LoadError("This build of MXNet cannot use a GPU. Set `gpus: 0`.")
    enter_container(given)
    return ScriptHandler(given, MxnetDefaults(archive, given.placement))
