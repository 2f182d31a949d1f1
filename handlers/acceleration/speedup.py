"""Gives each model that user code has loaded its fast path, and records what was done."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from .. import description
from ..errors import summary
from ..planning.archive import OLDEST_TRANSFORMERS, Options
from . import search
from .suitability import OnDisabled, Unsuited, require_version

log = logging.getLogger("rehost")


def accelerate(loaded: Any, options: Options, script: ModuleType | None = None) -> Speedup:
    """Speeds up the models in `loaded`, however deep, and those in the script's globals."""
    speedup = Speedup(options)
    is_batched = False
    if {"transformers", "sklearn"} & sys.modules.keys():
        speedup.offer(loaded)
        is_batched = bool(speedup.batching)
        search.walk([loaded, *(vars(script).values() if script else ())], speedup.offer)
    # Any other object calls its models from its own code, which may keep per-request state.
    if not (is_batched or loaded is None or isinstance(loaded, (Mapping, list, tuple))):
        speedup.own_classes.append(type(loaded).__name__)
    return speedup


class Speedup:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.notes: list[str] = []
        self.precisions: list[str] = []
        self.batching: str | None = None  # how concurrent calls are batched, if they can be
        self.stacks_rows = False
        self.own_classes: list[str] = []  # the user's classes, which may keep a request's state
        self._offered: dict[int, bool] = {}  # the result of `offer`, by the object's id
        self._batchings: dict[int, str | None] = {}  # by the id of a transformers model

    @property
    def merging(self) -> str | None:
        """Describes the batching if `batch.merge` lets user code pause for a batch."""
        return f"merged, {self.batching}" if self.batching and self._options.batch.merge else None

    def describe(self) -> dict[str, str]:
        found = {"acceleration": self.notes, "precision": self.precisions}
        return {key: "; ".join(notes) for key, notes in found.items() if notes}

    def offer(self, found: Any) -> bool:
        """Speeds up the object if it is a model. Returns True if its members need no search."""
        if id(found) not in self._offered:
            if _is_a(found, "transformers.", "Pipeline", "PreTrainedModel"):
                self._offered[id(found)] = self._transformer(found)
            elif self._options.accelerate and _is_a(found, "sklearn.", "BaseEstimator"):
                self._offered[id(found)] = self._estimator(found)
        return self._offered.get(id(found), False)

    def _estimator(self, model: Any) -> bool:
        from .tabular import estimators

        if not estimators.is_row_wise(model):
            return self._ensemble(model)
        search.walk([model], self._ensemble)
        batching = estimators.stack_calls(model, self._options.batch.max_size)
        self.batching, self.stacks_rows = self.batching or batching, bool(batching)
        return True

    def _ensemble(self, model: Any) -> bool:
        from .tabular import trees

        name = type(model).__name__
        if is_fast := trees.install(model, self._on_disabled(name)):
            self.notes.append(f"{name}: all trees in one step")
        return is_fast

    def _transformer(self, found: Any) -> bool:
        is_pipeline = _is_a(found, "transformers.", "Pipeline")
        model = found.model if is_pipeline else found
        if not _is_a(model, "transformers.", "PreTrainedModel"):
            return True
        if id(model) not in self._batchings:
            self._batchings[id(model)] = self._speed_up(model)
        batching = self._batchings[id(model)]
        self.batching = self.batching or batching
        own = [type(each).__name__ for each in dict.fromkeys((found, model)) if _has_own_code(each)]
        self.own_classes += own
        if is_pipeline and batching and not own:
            from .pipelines import batch_rows

            batch_rows(found)
        return bool(batching or not own or self.precisions)

    def _speed_up(self, model: Any) -> str | None:
        wanted, name = self._options.precision, type(model).__name__
        if wanted == "float32":
            return self._fast_path(model, name, wanted)
        from . import precision

        is_kept = wanted == "checkpoint"
        note = precision.as_saved(model) if is_kept else precision.lower(model, wanted)
        self.precisions.append(f"{name}: {note}")
        batching = self._fast_path(model, name, precision.of(model))
        if precision.of(model) != "float32":
            precision.keep_float32_interface(model)
        return batching

    def _fast_path(self, model: Any, name: str, precision: str) -> str | None:
        try:
            if not self._options.accelerate:
                raise Unsuited("`accelerate` is false")
            require_version("transformers", OLDEST_TRANSFORMERS)
            require_version("torch", (1, 9))
            from .install import install

            note, batching = install(
                model, self._options.batch.max_size, precision, self._on_disabled(name)
            )
        except Exception as error:
            if not isinstance(error, Unsuited):
                log.warning("The fast path failed on %s.", name, exc_info=error)
            reason = error if isinstance(error, Unsuited) else summary(error)
            self.notes.append(f"{name} takes the stock path: {reason}")
            return None
        self.notes.append(f"{name}: {note}")
        return batching

    def _on_disabled(self, name: str) -> OnDisabled:
        """Makes the callback that rewrites the next note if its fast path is turned off."""
        place = len(self.notes)

        def on_disabled(reason: str) -> None:
            self.notes[place] = f"{name} has gone back to the stock path: {reason}"
            log.warning("%s.", self.notes[place])
            description.changed()

        return on_disabled


def _has_own_code(value: Any) -> bool:
    replaced = vars(value).keys() & {"preprocess", "_forward", "forward", "postprocess"}
    replaced = (
        replaced or vars(value).get("_forward_pre_hooks") or vars(value).get("_forward_hooks")
    )
    return bool(replaced) or not type(value).__module__.startswith(("transformers.", "rehost."))


def _is_a(value: Any, package: str, *names: str) -> bool:
    # Classes are compared by name, since importing one would load much that may go unused.
    return any(
        cls.__name__ in names and cls.__module__.startswith(package) for cls in type(value).__mro__
    )
