"""Gives a worker the variables and import path that the container had."""

from __future__ import annotations

import logging
import os

from ...worker import usercode
from ...worker.placement import LoadInputs
from .variables import whole_number


def enter_container(given: LoadInputs) -> None:
    archive, script, placement = given.archive, given.script, given.placement
    code = archive.root / "code"
    usual = {
        "SM_MODEL_DIR": archive.root,
        "SM_NUM_CPUS": placement.threads,
        "SM_NUM_GPUS": placement.gpus,
        "SM_CURRENT_HOST": "algo-1",
        "SAGEMAKER_PROGRAM": script.name if script else "inference.py",
        "SAGEMAKER_SUBMIT_DIRECTORY": script.parent if script else code,
    }
    os.environ.update({k: str(value) for k, value in usual.items() if k not in archive.env})
    if level := whole_number(archive.env, "SAGEMAKER_CONTAINER_LOG_LEVEL"):
        logging.getLogger().setLevel(level)
    usercode.lead_import_path(script.parent if script else code, code, archive.root)
    # The original servers also set PYTHONPATH, so that the script's subprocesses find its code.
    if script:
        paths = [str(script.parent), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
