"""The built-in algorithm: a model, or an ensemble, with no script."""

from __future__ import annotations

from typing import Any

import numpy as np

from ....configs import LoadError
from ... import timing
from ...errors import BadRequest, RequestError, UnsupportedContentType
from ...interface import Handler, Request, Response
from ...planning.archive import Archive
from ...worker.placement import LoadInputs
from ..container.variables import is_multi_model
from . import boosters, files, formats, release, rows
from .replies import Replies

_VOTING = ("binary:hinge", "multi:softmax")


def load(given: LoadInputs) -> Handler:
    return Algorithm(given.archive)


class Algorithm(Handler):
    batched = is_tabular = True

    def __init__(self, archive: Archive) -> None:
        self._image, self._paths = release.of(archive), files.served(archive)
        self._models = list(map(boosters.load, self._paths))
        self._shifts = release.shifts_libsvm(archive)
        first = self._first = self._models[0]
        for model in self._models:
            model.stop_at_best_round(self._image)
        if len({(model.features, model.classes) for model in self._models}) > 1:
            raise LoadError(
                f"{', '.join(path.name for path in self._paths)} differ in their features or "
                "classes, and so are no ensemble. Leave only one model in the archive."
            )
        self._votes = first.objective in _VOTING and not is_multi_model(archive.env)
        self._replies = Replies(archive.env, self._image, first)
        self._predict = boosters.Batched(self._run, first.features, archive.options.batch.max_size)
        self.batching = self._predict.description

    def handle(self, request: Request) -> Response:
        if not request.body:
            return Response(status=204, content_type="text/html; charset=utf-8")
        timing.stage("decode")
        form = formats.of(request.content_type)
        try:
            given = self._decode(request, form)
        except BadRequest as error:
            raise UnsupportedContentType(
                f"Loading {form} data failed with Exception, please ensure data is in {form} "
                f"format:\n {error.message}"
            ) from None
        timing.stage("model")
        try:
            given = self._shifted(given) if form == "libsvm" else given
            predictions = self._predict(self._check_feature_count(given, form))
        except BadRequest as error:
            raise BadRequest(f"Unable to evaluate payload provided: {error.message}") from None
        timing.stage("encode")
        return self._replies.write(predictions, self._replies.choose(request.headers.get("accept")))

    def describe(self) -> dict[str, Any]:
        return {
            "device": "cpu",
            "repliesOf": f"sagemaker-xgboost:{release.name(self._image)}",
            "modelFiles": [path.name for path in self._paths],
            "objective": self._first.objective,
            "features": self._first.features,
        }

    def error_response(self, error: RequestError, request: Request) -> Response:
        # The container sent errors as HTML, which would let text from a request be rendered as a
        # page.
        return Response.of_plain_error(error)

    def _decode(self, request: Request, form: str) -> Any:
        if form == "csv":
            return rows.from_csv(request.body, request.content_type)
        if form == "libsvm":
            return rows.from_libsvm(request.body, request.content_type)
        return rows.from_recordio(request.body)

    def _shifted(self, given: Any) -> Any:
        if self._shifts is None and given.indices.min() > 0:
            raise BadRequest(
                "The request has no index 0, so image 3.2-0 counts its indices from 1, and earlier "
                f"images from 0. {release.SET_IMAGE}"
            )
        return rows.counted_from_one(given) if self._shifts else given

    def _check_feature_count(self, given: Any, form: str) -> Any:
        """Check the number of features, which the container did only for a pickled model."""
        columns, features = given.shape[1], self._first.features
        if not self._first.is_pickled:
            return given
        if form == "libsvm" and columns == features + 1 and self._image < (1, 2):
            return given[:, :features]  # Older xgboost ignored an extra column.
        if form == "libsvm" and columns > features + 1:
            problem = "is larger than"
        elif form != "libsvm" and columns not in (features, features - 1):
            problem = "is not consistent with"
        else:
            return given
        raise BadRequest(
            f"Feature size of {form} inference data {columns} {problem} feature size of trained "
            f"model {features}. Send no label column and no separator at the end of a line."
        )

    def _run(self, given: Any) -> np.ndarray:
        each = boosters.predict_each(self._models, given)
        if len(each) == 1:
            return each[0]
        if not self._votes:
            return np.mean(each, axis=0)
        # Sorted, so that the smallest label wins a tie.
        labels = np.sort(each, axis=0)
        counts = (labels[:, None] == labels[None]).sum(axis=1)
        return np.take_along_axis(labels, counts.argmax(axis=0)[None], axis=0)[0]
