"""Faster ways to the same answers, applied in place to the models that user code loads."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

from .. import description
from ..errors import summary
from ..planning.archive import Options
from . import finding

log = logging.getLogger("rehost")


class Unsuited(Exception):
    """A model keeps the stock path, for the reason given."""


def accelerate(loaded: Any, options: Options, script: ModuleType | None = None) -> Speedup:
    """Speeds up the models in `loaded`, however deep, and those in the script's globals."""
    speedup = Speedup(options)
    is_batched = False
    if {"transformers", "sklearn"} & sys.modules.keys():
        speedup.offer(loaded)
        is_batched = bool(speedup.batching)
        finding.walk([loaded, *(vars(script).values() if script else ())], speedup.offer)
    # What lies deeper is called by code that may keep a request's state.
    if not (is_batched or loaded is None or isinstance(loaded, (Mapping, list, tuple))):
        speedup.own_classes.append(type(loaded).__name__)
    return speedup


def preload(options: Options) -> None:
    """Imports what `accelerate` will, in the parent of the workers that will call it."""
    transformers = sys.modules.get("transformers")
    if transformers and options.accelerate and has_transformers_5():
        for module in (f"{__package__}.install", "onnx.parser", "onnxruntime"):
            import_module(module)
        transformers.PreTrainedModel  # noqa: B018 (It imports its classes on first use.)
    if "sklearn" in sys.modules:
        _warm_up_sklearn()


@lru_cache(maxsize=None)
def _warm_up_sklearn() -> None:
    for module in ("estimators", "trees"):
        import_module(f"{__package__}.tabular.{module}")
    # Its first check of an input scans the installed packages, which would cost each worker 1.5 MB.
    import_module("sklearn.utils").check_array(import_module("numpy").zeros((1, 1), "float32"))


def has_transformers_5() -> bool:
    return sys.modules["transformers"].__version__.startswith("5.")


def _is_late_4s_encoder(model: Any) -> bool:
    """The packed encoder on a CPU needs nothing of version 5, but a recent Python and torch."""
    torch, transformers = (
        tuple(map(int, sys.modules[name].__version__.split(".")[:2]))
        for name in ("torch", "transformers")
    )
    if sys.version_info < (3, 10) or torch < (2, 6) or transformers < (4, 49):
        return False
    from .encoders.layouts import LAYOUTS

    return model.device.type == "cpu" and model.config.model_type in LAYOUTS


class Speedup:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.notes: list[str] = []
        self.precisions: list[str] = []
        self.batching: str | None = None  # how concurrent calls are batched, if they can be
        self.stacks_rows = False
        self.own_classes: list[str] = []  # may keep a request's state
        self._answers: dict[int, bool] = {}  # of `offer`
        self._batchings: dict[int, str | None] = {}  # by transformers model

    @property
    def merging(self) -> str | None:
        """As `batching`, if `batch.merge` lets user code pause for it."""
        return f"merged, {self.batching}" if self.batching and self._options.batch.merge else None

    def describe(self) -> dict[str, str]:
        found = {"acceleration": self.notes, "precision": self.precisions}
        return {key: "; ".join(notes) for key, notes in found.items() if notes}

    def offer(self, found: Any) -> bool:
        """Speeds it up if it is a model. Says whether nothing more is to be found in it."""
        if id(found) not in self._answers:
            if _is_a(found, "transformers.", "Pipeline", "PreTrainedModel"):
                self._answers[id(found)] = self._transformer(found)
            elif self._options.accelerate and _is_a(found, "sklearn.", "BaseEstimator"):
                self._answers[id(found)] = self._estimator(found)
        return self._answers.get(id(found), False)

    def _estimator(self, model: Any) -> bool:
        from .tabular import estimators

        if not estimators.is_row_wise(model):
            return self._ensemble(model)
        finding.walk([model], self._ensemble)
        batching = estimators.stack_calls(model, self._options.batch.max_size)
        self.batching, self.stacks_rows = self.batching or batching, bool(batching)
        return True

    def _ensemble(self, model: Any) -> bool:
        from .tabular import trees

        name = type(model).__name__
        if is_fast := trees.install(model, self._on_off(name)):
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
            precision.convert_at_the_edges(model)
        return batching

    def _fast_path(self, model: Any, name: str, precision: str) -> str | None:
        try:
            if not self._options.accelerate:
                raise Unsuited("`accelerate` is false")
            if not (has_transformers_5() or _is_late_4s_encoder(model)):
                version = sys.modules["transformers"].__version__
                raise Unsuited(f"it has no fast path on transformers {version}")
            from .install import install

            note, batching = install(
                model, self._options.batch.max_size, precision, self._on_off(name)
            )
        except Exception as error:
            if not isinstance(error, Unsuited):
                log.warning("The fast path failed on %s.", name, exc_info=error)
            reason = error if isinstance(error, Unsuited) else summary(error)
            self.notes.append(f"{name} takes the stock path: {reason}")
            return None
        self.notes.append(f"{name}: {note}")
        return batching

    def _on_off(self, name: str) -> Callable[[str], None]:
        """For the model whose note comes next."""
        place = len(self.notes)

        def on_off(reason: str) -> None:
            self.notes[place] = f"{name} has gone back to the stock path: {reason}"
            log.warning("%s.", self.notes[place])
            description.changed()

        return on_off


def _has_own_code(value: Any) -> bool:
    replaced = vars(value).keys() & {"preprocess", "_forward", "forward", "postprocess"}
    replaced = (
        replaced or vars(value).get("_forward_pre_hooks") or vars(value).get("_forward_hooks")
    )
    return bool(replaced) or not type(value).__module__.startswith(("transformers.", "rehost."))


def _is_a(value: Any, package: str, *names: str) -> bool:
    # By name, since asking a library for the class imports much that may go unused.
    return any(
        cls.__name__ in names and cls.__module__.startswith(package) for cls in type(value).__mro__
    )
