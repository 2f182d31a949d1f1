"""The built-in algorithm's replies, in the shapes of each image."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ....configs import LoadError
from ...codecs import media, recordio, tables
from ...interface import Response
from ..container.variables import is_multi_model
from . import release
from .boosters import Model

log = logging.getLogger("rehost")

_CSV_REPLY = "text/csv; charset=utf-8"
_REGRESSIONS = (
    "reg:absoluteerror", "reg:gamma", "reg:linear", "reg:logistic", "reg:squarederror",
    "reg:tweedie",
)  # fmt: skip
_CLASSIFIERS = (
    "binary:hinge",
    "binary:logistic",
    "binary:logitraw",
    "multi:softmax",
    "multi:softprob",
)


class Replies:
    def __init__(self, env: Mapping[str, str], image: release.Version, model: Model) -> None:
        self._model, self._is_batch = model, bool(env.get("SAGEMAKER_BATCH"))
        self._is_multi_model = is_multi_model(env)
        self._keys: list[str] = []
        selects = image >= release.SELECTS_OUTPUT and not self._is_multi_model
        if selects and env.get(release.OUTPUT_VARIABLE):
            self._keys = env[release.OUTPUT_VARIABLE].replace(" ", "").lower().split(",")
            self._check_keys()
        self._reads_accept = image >= release.READS_ACCEPT or bool(self._keys)
        self._offered = [media.CSV, media.JSON, media.JSON_LINES, media.RECORDIO]
        if self._is_multi_model:
            self._reads_accept, self._offered = True, [media.JSON, media.CSV]
        self._default = env.get("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT")

    def choose(self, accept: str | None) -> str:
        if not self._reads_accept:
            return media.CSV
        if self._is_multi_model and (accept or "").lower() in ("csv", "json"):
            return media.CSV if str(accept).lower() == "csv" else media.JSON
        is_open = media.essence(accept) in ("", "*/*")
        return media.choose(self._default if is_open else accept, self._offered)

    def write(self, predictions: np.ndarray, kind: str) -> Response:
        body = self._body(predictions.tolist(), kind)
        content = body if isinstance(body, bytes) else body.encode()
        return Response(content, _CSV_REPLY if kind == media.CSV else kind)

    def _body(self, values: list[Any], kind: str) -> str | bytes:
        if self._is_multi_model and kind == media.JSON:
            return json.dumps(values)
        if self._keys:
            selected = list(map(self._selected, values))
            if kind != media.CSV:
                return _of_records(selected, kind)
            table = tables.write_rows([row[key] for key in self._keys] for row in selected)
            return table if self._is_batch else table[:-1]
        if self._is_batch:
            return _lines(values)
        if self._is_multi_model or not self._reads_accept:
            return ",".join(map(str, values))
        if kind == media.CSV:
            is_table = values and isinstance(values[0], list)
            return tables.write_rows(values) if is_table else _lines(values)
        return _of_records([{"score": value} for value in values], kind)

    def _selected(self, value: Any) -> dict[str, Any]:
        found = {key: each for key, each in self._outputs(value).items() if key in self._keys}
        return {**found, **{key: math.nan for key in self._keys if key not in found}}

    def _outputs(self, value: Any) -> dict[str, Any]:
        """Return every selectable output, in the order in which the container wrote them."""
        objective = self._model.objective
        if objective in _REGRESSIONS:
            return {"predicted_score": value}
        if objective == "multi:softprob":
            score, scores, label = max(value), value, value.index(max(value))
        else:
            threshold = {"binary:logistic": 0.5, "binary:logitraw": 0}.get(objective)
            label = value if threshold is None else int(value > threshold)
            score, scores = value, [1 - value, value]
        found = {"predicted_label": label, "labels": list(range(self._model.classes or 2))}
        if objective in ("binary:logistic", "multi:softprob"):
            found.update(probability=score, probabilities=scores)
        return {**found, "raw_score": score, "raw_scores": scores}

    def _check_keys(self) -> None:
        objective = self._model.objective
        if objective not in (*_REGRESSIONS, *_CLASSIFIERS):
            raise LoadError(f"{release.OUTPUT_VARIABLE} has no keys for {objective}. Remove it.")
        known = self._outputs([0.0] if objective == "multi:softprob" else 0.0)
        if unknown := [key for key in self._keys if key not in known]:
            log.warning(
                "%s will be NaN: %s has %s.", ", ".join(unknown), objective, ", ".join(known)
            )


def _lines(values: list[Any]) -> str:
    return "".join([f"{value}\n" for value in values])


def _of_records(records: list[dict[str, Any]], kind: str) -> str | bytes:
    if kind == media.RECORDIO:
        return recordio.write({key: [each[key] for each in records] for key in records[0]})
    if kind == media.JSON_LINES:
        return "".join(f"{json.dumps(record)}\n" for record in records)
    return json.dumps({"predictions": records})
