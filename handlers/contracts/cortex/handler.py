from __future__ import annotations

from ...interface import Handler
from ...worker.placement import LoadInputs
from . import batch, predictors, realtime
from .project import api_of


def load(given: LoadInputs) -> Handler:
    archive, placement = given.archive, given.placement
    api = api_of(archive)
    if api.is_batch and placement.job is None:
        return batch.Submissions(api, archive, placement)
    predictor = predictors.build(api, archive, placement, given.workspace.path / "models")
    if api.is_batch:
        return batch.Worker(predictor)
    return realtime.RealtimeHandler(api, predictor, archive, placement)
