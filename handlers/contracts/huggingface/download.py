"""Brings a model from the Hub into a worker's folder, in a form that its transformers can read."""

from __future__ import annotations

from pathlib import Path

from ....configs import Address
from ....sources.workspace.views import link
from ...worker.placement import LoadInputs
from ..container import hub
from . import settings


def model_dir(given: LoadInputs) -> Path:
    """The folder of HF_MODEL_ID, or else the archive's."""
    archive, name = given.archive, given.archive.env.get("HF_MODEL_ID")
    runs_code = bool(given.script) or settings.trusts_remote_code(archive.env)
    pickles = settings.transformers_version() < (4, 30)
    if pickles and archive.from_hub and archive.origin and not name:
        address = f"hf://{Address(archive.options.source).repository}@{archive.origin.name}"
        for path in hub.replicas_copy(address, runs_code, pickles).glob("pytorch_model*"):
            if not (archive.root / path.name).exists():
                link(path, archive.root / path.name)
    return hub.model_dir(given, name, runs_code, pickles)
