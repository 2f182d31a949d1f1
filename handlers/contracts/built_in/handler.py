"""Serves a built-in algorithm's model."""

from __future__ import annotations

import re
from itertools import accumulate
from typing import Any

import numpy as np

from ... import timing
from ...batching.scheduler import BatchedCall
from ...codecs import limits, media
from ...errors import BadRequest, RequestError
from ...interface import Handler, Request, Response
from ...planning.archive import Archive
from ...worker.placement import LoadInputs
from . import FACTORIZATION, decoding, replies, rows, saved
from .models import MODELS, Columns, Model

_DEFAULT_MAX_ROWS = 1024
_VERBOSE = re.compile(r';\s*verbose\s*=\s*"?true', re.IGNORECASE)


def load(given: LoadInputs) -> Handler:
    return Algorithm(given.archive)


class Algorithm(Handler):
    batched = is_tabular = True

    def __init__(self, archive: Archive) -> None:
        found = self._saved = saved.read(archive.root)
        self._model = MODELS[found.algorithm](found, archive.env)
        self._types = [
            kind for kind in decoding.TYPES if (kind, found.algorithm) != (media.CSV, FACTORIZATION)
        ]
        self._default_accept = archive.env.get("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", "")
        self._predict = BatchedCall(_run, archive.options.batch.max_size or _DEFAULT_MAX_ROWS)
        self.batching = f"stacked: up to {self._predict.max_rows} rows share a call"

    def handle(self, request: Request) -> Response:
        timing.stage("decode")
        accept = request.headers.get("accept", "")
        accept = self._default_accept if accept in ("", "*/*") else accept
        kind = media.require(request.content_type, self._types)
        reply_kind = media.choose(accept, replies.TYPES)
        model = self._model.verbose() if _VERBOSE.search(accept) else self._model
        features = self._saved.features
        try:
            given = decoding.read(request.body, kind, request.content_type or "", features)
            limits.require(len(given) * model.outputs, limits.MAX_VALUES, "values in its reply")
            if model.makes_dense:
                limits.require(4 * len(given) * features, limits.MAX_BYTES, "bytes")
            timing.stage("model")
            columns = self._predict((model, given), key=(model, type(given)), rows=len(given))
            model.check(columns)
        except BadRequest as error:
            message = f"unable to evaluate payload provided: {error.message}"
            raise BadRequest(message, error.status) from None
        timing.stage("encode")
        return Response(replies.write(columns, reply_kind, self._saved.algorithm), reply_kind)

    def describe(self) -> dict[str, Any]:
        found = self._saved
        facts = {"device": "cpu", "algorithm": found.algorithm, "features": found.features}
        return {**facts, "predictorType": found.predictor_type} if found.predictor_type else facts

    def error_response(self, error: RequestError, request: Request) -> Response:
        return Response.of_plain_error(error)


def _run(calls: list[tuple[Model, rows.Rows]]) -> list[Columns]:
    model, parts = calls[0][0], [part for _, part in calls]
    blocks = rows.blocks(rows.stacked(parts), model.per_row, model.per_entry)
    # `Model.check` reports an overflow later, to only the request that caused it.
    with np.errstate(all="ignore"):
        results = list(map(model.predict, blocks))
    whole = results[0]
    if len(results) > 1:
        whole = {key: np.concatenate([each[key] for each in results]) for key in whole}
    ends = list(accumulate(map(len, parts)))
    return [
        {key: column[start:end] for key, column in whole.items()}
        for start, end in zip([0, *ends], ends)
    ]
