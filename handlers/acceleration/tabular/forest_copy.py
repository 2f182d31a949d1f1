"""Joins a forest's trees into one tree, which is used only while they cannot have changed.

Comparing the joined copy with the trees would cost more than it saves. But to change a tree, code
must read its estimator's `tree_` or `__dict__`, or already hold a reference, and both are detected.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, repeat
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import numpy as np

from . import joining

_QUIET_CALLS = 64  # consecutive calls with no read of a tree, before a copy is made
# If a copy is discarded after fewer calls than this, the wait for the next copy doubles. Spot
# checks against the stock model also read the trees, but less often than this.
_WORTHWHILE_CALLS = 1000
_MAX_BYTES = 1 << 26
# Beyond this many input values, repeating them for each tree costs more than a call for each.
_MAX_INPUT = 2048
_TREE_ATTRIBUTES = frozenset({"tree_", "__dict__", "__getstate__", "__reduce__", "__reduce_ex__"})

_last_read = object()  # a sentinel, replaced whenever any forest's tree is read


def _record_read(estimator: Any, name: str) -> Any:
    """Replaces `__getattribute__` on an estimator's class, to notice reads of its tree."""
    global _last_read
    if name in _TREE_ATTRIBUTES:
        _last_read = object()
    return object.__getattribute__(estimator, name)


def dicts_of(estimators: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """Returns each estimator's `__dict__` without recording a read."""
    return map(object.__getattribute__, estimators, repeat("__dict__"))


class Leaves:
    """Computes the leaf value for each tree and row. All estimators must be of one class."""

    def __init__(self) -> None:
        self._quiet_calls, self._quiet_since = 0, _last_read
        self._quiet_calls_needed = _QUIET_CALLS
        self._joined: _Joined | None = None

    def __call__(self, estimators: Sequence[Any], X: Any) -> np.ndarray:
        if type(X) is np.ndarray and X.size <= _MAX_INPUT:
            joined = self._current(estimators, X.shape[1])
            if joined:
                return joined.predict(X)
        return np.array(list(map(methodcaller("predict", X), _trees_of(estimators))))

    def _current(self, estimators: Sequence[Any], width: int) -> _Joined | None:
        joined, last_read = self._joined, _last_read
        if joined and joined.is_copy_of(estimators, width):
            return joined
        if joined:
            was_wasted = joined.calls < _WORTHWHILE_CALLS
            self._quiet_calls_needed = 2 * self._quiet_calls_needed if was_wasted else _QUIET_CALLS
        self._joined = joined = None  # Its references to the trees would fail `_can_join`.
        kind: Any = type(estimators[0])
        if kind.__getattribute__ is not _record_read:
            kind.__getattribute__ = _record_read
        self._quiet_calls = self._quiet_calls + 1 if self._quiet_since is last_read else 0
        self._quiet_since = last_read
        if self._quiet_calls >= self._quiet_calls_needed:
            self._quiet_calls = 0
            if _can_join(estimators):
                self._joined = _Joined(list(_trees_of(estimators)), width, last_read)
        return None


class _Joined:
    def __init__(self, trees: list[Any], width: int, last_read: object) -> None:
        self._trees, self._width, self._last_read = trees, width, last_read
        self.calls = 0
        states = [tree.__getstate__() for tree in trees]
        first, selectors = states[0], len(trees) - 1
        *starts, size = accumulate([selectors, *map(itemgetter("node_count"), states)])
        nodes: Any = np.zeros(size, first["nodes"].dtype)
        values = np.zeros((size, *first["values"].shape[1:]))
        for start, state in zip(starts, states):
            place = slice(start, start + state["node_count"])
            nodes[place], values[place] = state["nodes"], state["values"]
            for children in (nodes["left_child"][place], nodes["right_child"][place]):
                children[children >= 0] += start  # A leaf's children are negative.
        nodes["feature"][:selectors] = width
        joining.write_selector_nodes(nodes, starts, ("threshold", "left_child", "right_child"))
        self._tree = type(trees[0])(width + 1, trees[0].n_classes, 1)
        self._tree.__setstate__({**first, "node_count": size, "nodes": nodes, "values": values})

    def is_copy_of(self, estimators: Sequence[Any], width: int) -> bool:
        is_untouched = self._last_read is _last_read
        return is_untouched and width == self._width and list(_trees_of(estimators)) == self._trees

    def predict(self, X: np.ndarray) -> np.ndarray:
        count = len(self._trees)
        self.calls += 1
        return self._tree.predict(joining.for_each_tree(X, count)).reshape(count, len(X), -1)


def _trees_of(estimators: Sequence[Any]) -> Iterator[Any]:
    return map(itemgetter("tree_"), dicts_of(estimators))


def _can_join(estimators: Sequence[Any]) -> bool:
    # A count above 2 means that user code holds a tree, a view of its arrays, or the dict with it.
    if max(map(sys.getrefcount, chain(_trees_of(estimators), dicts_of(estimators)))) > 2:
        return False
    trees = list(_trees_of(estimators))
    if {type(tree).__module__ for tree in trees} != {"sklearn.tree._tree"}:
        return False
    _, arguments, state = trees[0].__reduce__()
    node_bytes = state["nodes"][0].nbytes + state["values"][0].nbytes
    is_known = len(arguments) == 3 and len(state) == 4  # A later version's trees may hold more.
    return is_known and sum(map(attrgetter("node_count"), trees)) * node_bytes <= _MAX_BYTES
