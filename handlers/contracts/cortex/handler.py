from __future__ import annotations

from pathlib import Path

from ....sources.workspace.views import Workspace
from ...interface import Handler
from ...planning.archive import Archive
from ...worker.placement import Placement
from . import batch, predictors, realtime
from .project import api_of


def load(
    archive: Archive, script: Path | None, placement: Placement, workspace: Workspace
) -> Handler:
    api = api_of(archive)
    if api.is_batch and placement.job is None:
        return batch.Submissions(api, archive, placement)
    predictor = predictors.build(api, archive, placement, workspace.path / "models")
    if api.is_batch:
        return batch.Worker(predictor)
    return realtime.RealtimeHandler(api, predictor, archive, placement)
