"""Exact nearest-neighbour search in bounded memory.

A float32 matrix product is fast, but it loses precision where points lie close together, and its
rounding depends on a row's position in the batch. So it is used only to rule out points that are
too far away for any rounding error to matter. The distances to the remaining points are computed
from their differences, in float64.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .rows import BLOCK

_SCORES = 1 << 20  # the most scores that one matrix product computes
# Queries per block on a large index. Each matrix product then still covers thousands of points.
_MAX_QUERIES = 256
_GROUPS = 64
_FEW = 1 << 13  # below this many differences, brute force is faster than pruning
_EPSILON, _TINY, _HUGE = 2.0**-23, 1e-37, 1e37


class Index:
    def __init__(self, points: np.ndarray, k: int) -> None:
        self._points, self._k = points, k
        self._centre = points.mean(axis=0, dtype=np.float64)
        origins = np.stack([self._centre, np.zeros_like(self._centre)])
        spreads, norms = (
            self._squared_distances(origins, np.full(len(points), each), np.arange(len(points)))
            for each in (0, 1)
        )
        self._max_spread, self._max_norm = spreads.max(), np.sqrt(norms.max())
        with np.errstate(over="ignore"):
            self._spreads = spreads.astype(np.float32)
        self.numbers_per_row = min(len(points), BLOCK // _MAX_QUERIES) + points.shape[1] + 8 * k

    def search(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's `k` nearest points and their squared distances, nearest first.

        Points at the same distance keep their order in the index.
        """
        queries, count = queries.astype(np.float64), len(queries)
        if count * self._points.size <= _FEW:
            squared = np.square(queries[:, None] - self._points).sum(axis=2)
            nearest = squared.argsort(axis=1, kind="stable")[:, : self._k]
            return nearest, squared[np.arange(count)[:, None], nearest]
        found, waiting = [], 0
        for rows, points in self._candidates(queries):
            found.append((rows, points, self._squared_distances(queries, rows, points)))
            if (waiting := waiting + len(rows)) > BLOCK:
                found, waiting = [self._best(found, count)], 0
        _, points, squared = self._best(found, count)
        return points.reshape(count, -1), squared.reshape(count, -1)

    def _best(self, found: list[tuple[np.ndarray, ...]], count: int) -> tuple[np.ndarray, ...]:
        rows, points, squared = map(np.concatenate, zip(*found))
        # Lexsort is stable, so ties keep the order of the index.
        order = np.lexsort((squared, rows))
        firsts = rows[order].searchsorted(np.arange(count))
        kept = order[np.arange(len(rows)) - firsts[rows[order]] < self._k]
        return rows[kept], points[kept], squared[kept]

    def _candidates(self, queries: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, tile by tile, the (query, point) pairs in which the point may be a neighbour."""
        # With c the centre, |q - p|² is the score |p - c|² - 2 (q - c)·p, plus a term without p.
        shifted = -2 * (queries - self._centre)
        lengths = np.linalg.norm(shifted, axis=1)
        scale = lengths * self._max_norm
        error = (queries.shape[1] + 4) * (_EPSILON * scale + _TINY * (1 + self._max_norm))
        error += 2 * _EPSILON * self._max_spread
        # No point is ruled out for a query whose scores may overflow float32.
        may_overflow = scale + lengths + self._max_spread > _HUGE
        error[may_overflow], shifted[may_overflow] = np.inf, 0
        shifted, count, k = shifted.astype(np.float32), len(queries), self._k
        least = np.full((count, k), np.inf, np.float32)
        step = max(_SCORES // count, 4 * k)
        for start in range(0, len(self._points), step):
            scores = shifted @ self._points[start : start + step].T
            scores += self._spreads[start : start + step]
            # The largest of any k scores is an upper bound on the k-th smallest. Taking the minimum
            # of each group is a cheap way to get a tight bound.
            groups = min(max(_GROUPS, 4 * k), scores.shape[1])
            grouped = scores[:, : scores.shape[1] // groups * groups].reshape(count, -1, groups)
            least = np.partition(np.hstack([least, grouped.min(axis=1)]), k - 1)[:, :k]
            limits = (least[:, -1] + 2 * error).astype(np.float32)
            rows, points = np.divmod(np.flatnonzero(scores <= limits[:, None]), scores.shape[1])
            yield rows, points + start

    def _squared_distances(
        self, queries: np.ndarray, rows: np.ndarray, points: np.ndarray
    ) -> np.ndarray:
        found, step = np.empty(len(rows)), max(BLOCK // queries.shape[1], 1)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            differences = queries[rows[part]] - self._points[points[part]]
            found[part] = np.square(differences, out=differences).sum(axis=1)
        return found
