"""Faster ways to the same answers, applied in place to the models that user code loads."""

import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...configs import ModelArgs
from ..errors import summary

log = logging.getLogger("rehost")


class Unsuited(Exception):
    """A model keeps the stock path, for the reason given."""


@dataclass
class Speedup:
    notes: list[str] = field(default_factory=list)
    sharing: str | None = None  # how concurrent calls are joined, if they can be
    merging: str | None = None  # the same, if `batch.merge` lets user code pause for it
    own_classes: list[str] = field(default_factory=list)  # may keep a request's state

    def describe(self) -> dict[str, str]:
        return {"acceleration": "; ".join(self.notes)} if self.notes else {}


def accelerate(loaded: Any, args: ModelArgs) -> Speedup:
    """Speeds up the transformers models and pipelines in `loaded`, which may be a container."""
    speedup = Speedup()
    transformers = sys.modules.get("transformers")
    if transformers is None:
        return speedup
    outcomes: dict[int, str | None] = {}
    for found in _members(loaded):
        is_pipeline = _is_a(found, "Pipeline")
        model = found.model if is_pipeline else found
        if not _is_a(model, "PreTrainedModel"):
            continue
        if id(model) not in outcomes:
            outcomes[id(model)] = _speed_up(model, args, transformers.__version__, speedup)
        own = [type(each).__name__ for each in dict.fromkeys((found, model)) if _has_own_code(each)]
        speedup.own_classes += own
        if is_pipeline and outcomes[id(model)] and not own:
            from .pipelines import join_rows

            join_rows(found)
    speedup.sharing = next(filter(None, outcomes.values()), None)
    if speedup.sharing and args.batch.merge:
        speedup.merging = f"merged, {speedup.sharing}"
    return speedup


def _speed_up(model: Any, args: ModelArgs, version: str, speedup: Speedup) -> str | None:
    name = type(model).__name__
    try:
        if not args.accelerate:
            raise Unsuited("`accelerate` is false")
        if not version.startswith("5."):
            raise Unsuited(f"the fast path is for transformers 5, not {version}")
        from .install import install

        note, sharing = install(model, args.batch.max_size)
    except Exception as error:
        if not isinstance(error, Unsuited):
            log.warning("The fast path failed on %s.", name, exc_info=error)
        reason = error if isinstance(error, Unsuited) else summary(error)
        speedup.notes.append(f"{name} takes the stock path: {reason}")
        return None
    speedup.notes.append(f"{name}: {note}")
    return sharing


def _members(value: Any, depth: int = 3) -> Iterator[Any]:
    yield value
    if depth and isinstance(value, Mapping | list | tuple) and len(value) < 100:
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _members(member, depth - 1)


def _has_own_code(value: Any) -> bool:
    replaced = vars(value).keys() & {"preprocess", "_forward", "postprocess"}
    return bool(replaced) or not type(value).__module__.startswith(("transformers.", "rehost."))


def _is_a(value: Any, name: str) -> bool:
    # By name, since asking transformers for the class imports much that may go unused.
    return any(
        cls.__name__ == name and cls.__module__.startswith("transformers.")
        for cls in type(value).__mro__
    )
