"""Joins many trees below one root. An extra column of the input selects the tree.

One call of scikit-learn's compiled code then walks them all.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def write_selector_nodes(nodes: np.ndarray, starts: Sequence[int], fields: Sequence[str]) -> None:
    """Makes the first nodes a binary search for the trees whose roots are at `starts`.

    `fields` names a node's threshold, left child and right child.
    """
    threshold, left, right = (nodes[field] for field in fields)

    def root(at: int, first: int, count: int) -> int:
        if count == 1:
            return starts[first]
        half = count // 2
        threshold[at] = first + half - 0.5
        left[at] = root(at + 1, first, half)
        right[at] = root(at + half, first + half, count - half)
        return at

    root(0, 0, len(starts))


def for_each_tree(X: np.ndarray, count: int) -> np.ndarray:
    """Repeat the rows once for each tree, with the tree's index as an extra last column."""
    rows, width = X.shape
    repeated = np.empty((count, rows, width + 1), X.dtype)
    repeated[..., :width], repeated[..., width] = X, np.arange(count)[:, None]
    return repeated.reshape(-1, width + 1)
