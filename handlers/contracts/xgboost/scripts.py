"""Script mode, which works as in the scikit-learn container but has other default hooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....configs import LoadError
from ....sources import layout
from ...codecs import arrays, media, text
from ...interface import Handler
from ...planning.libraries import provenance
from ...worker.placement import LoadInputs
from ..container.handler import ScriptHandler
from ..container.hooks import Hook
from ..container.process import enter_container
from ..sklearn.defaults import FlaskResponse, SklearnDefaults, encode
from . import boosters, release
from .decoding import decoder


def load(given: LoadInputs) -> Handler:
    archive = given.archive
    enter_container(given)
    for path in layout.files(archive.root):
        boosters.require_readable(path.name, provenance.read(path).versions.get("xgboost", ""))
    decoder.shifts, decoder.least_columns = release.shifts_libsvm(archive), 0
    return ScriptHandler(given, XgboostDefaults(archive, given.placement))


class XgboostDefaults(SklearnDefaults):
    _batched: boosters.Batched | None = None

    def input_fn(self, body: text.Body, content_type: str | None) -> Any:
        if self._batched:
            return decoder.rows(body, content_type)
        return decoder.decode(body, content_type)

    def predict_fn(self, data: Any, model: Any) -> Any:
        if self._batched:
            return self._batched(data).copy()  # The script's output_fn may modify the result.
        return model.predict(data, validate_features=False)

    def output_fn(self, prediction: Any, accept: str) -> Any:
        chosen = media.choose(accept, arrays.ENCODABLE)
        return FlaskResponse(encode(prediction, chosen), mimetype=chosen)

    def adopt(self, model: Any, own: Mapping[str, Hook]) -> None:
        if not ({"predict_fn", "transform_fn"} & own.keys() or hasattr(model, "predict")):
            raise LoadError(
                f"model_fn returned a {type(model).__name__}, which has no `predict` for the "
                "default predict_fn to call. Define predict_fn."
            )
        has_defaults = not {"input_fn", "predict_fn", "transform_fn"} & own.keys()
        if has_defaults and hasattr(model, "get_booster"):
            raise LoadError(
                f"model_fn returned an {type(model).__name__}, which cannot take the DMatrix of "
                "the default input_fn. Return its `get_booster()`, or set `contract: sklearn`."
            )
        held = (
            model.values()
            if isinstance(model, dict)
            else model
            if isinstance(model, (list, tuple))
            else [model]
        )
        found = [boosters.Model(each) for each in held if isinstance(each, boosters.xgb.Booster)]
        if found and boosters.LIBRARY >= (3, 1):
            decoder.least_columns = min(each.features for each in found)
        if has_defaults and type(model) is boosters.xgb.Booster:
            (known,) = found
            max_rows = self.archive.options.batch.max_size
            self._batched = boosters.Batched(
                lambda given: known.predict(boosters.matrix_of(given)), known.features, max_rows
            )
            self.batching = self._batched.description
