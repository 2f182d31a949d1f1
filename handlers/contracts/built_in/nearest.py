"""Exact nearest points, in bounded memory.

A matrix product in float32 is quick, but loses digits where points lie close together, and rounds
a row by its place in the batch. So it only rules out the points that are too far for any rounding
error to matter. The distances to the others are computed from their differences, in float64.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .rows import BLOCK

_TILE = 1 << 13  # points in one product
_FEW = 1 << 13  # below this many differences, ruling points out takes longer than it saves
_EPSILON, _TINY, _HUGE = 2.0**-23, 1e-37, 1e37


class Index:
    def __init__(self, points: np.ndarray, k: int) -> None:
        self._points, self._k = points, k
        self._tile = min(max(_TILE, 8 * k), len(points))
        self._centre = points.mean(axis=0, dtype=np.float64)
        origins = np.stack([self._centre, np.zeros_like(self._centre)])
        spreads, norms = (
            self._squared(origins, np.full(len(points), each), np.arange(len(points)))
            for each in (0, 1)
        )
        self._widest, self._longest = spreads.max(), np.sqrt(norms.max())
        with np.errstate(over="ignore"):
            self._spreads = spreads.astype(np.float32)
        self.numbers_per_row = self._tile // 4 + points.shape[1] + 8 * k

    def search(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `k` nearest points of each query, and their squared distances, in ascending order.

        Of points that are equally near, the earlier comes first.
        """
        queries, count = queries.astype(np.float64), len(queries)
        if count * self._points.size <= _FEW:
            squared = np.square(queries[:, None] - self._points).sum(axis=2)
            nearest = squared.argsort(axis=1, kind="stable")[:, : self._k]
            return nearest, squared[np.arange(count)[:, None], nearest]
        rows, points, squared = np.empty(0, int), np.empty(0, int), np.empty(0)
        for new_rows, new_points in self._candidates(queries):
            rows, points = np.concatenate([rows, new_rows]), np.concatenate([points, new_points])
            squared = np.concatenate([squared, self._squared(queries, new_rows, new_points)])
            order = np.lexsort((squared, rows))  # It is stable.
            ranks = np.arange(len(rows)) - rows[order].searchsorted(np.arange(count))[rows[order]]
            kept = order[ranks < self._k]
            rows, points, squared = rows[kept], points[kept], squared[kept]
        return points.reshape(count, -1), squared.reshape(count, -1)

    def _candidates(self, queries: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Pairs of a query and a point that may be among its nearest, a tile at a time."""
        # With c the centre, |q - p|² is |p - c|² - 2 (q - c)·p, plus a term that no p changes.
        shifted = -2 * (queries - self._centre)
        lengths = np.linalg.norm(shifted, axis=1)
        scale = lengths * self._longest
        error = (queries.shape[1] + 4) * (_EPSILON * scale + _TINY * (1 + self._longest))
        error += 2 * _EPSILON * self._widest
        # Where float32 may overflow, no point is ruled out.
        error[scale + lengths + self._widest > _HUGE] = np.inf
        shifted, limits = shifted.astype(np.float32), np.full(len(queries), np.inf)
        for start in range(0, len(self._points), self._tile):
            tile = slice(start, start + self._tile)
            scores = shifted @ self._points[tile].T
            scores += self._spreads[tile]
            if self._k == 1:
                limits = np.fmin(limits, scores.min(axis=1) + 2 * error)
            elif not start or scores.shape[1] == self._tile:
                kth = np.partition(scores, self._k - 1, axis=1)[:, self._k - 1]
                limits = np.fmin(limits, kth + 2 * error)
            found = np.flatnonzero(~(scores > limits.astype(np.float32)[:, None]))
            rows, points = np.divmod(found, scores.shape[1])
            yield rows, points + start

    def _squared(self, queries: np.ndarray, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        found, step = np.empty(len(rows)), max(BLOCK // queries.shape[1], 1)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            differences = queries[rows[part]] - self._points[points[part]]
            found[part] = np.square(differences, out=differences).sum(axis=1)
        return found
