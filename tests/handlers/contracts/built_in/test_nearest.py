"""The search for nearest points, against all distances in float64."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.handlers.contracts.built_in import nearest
from support import built_in


@given(
    seed=st.integers(0, 999),
    k=st.sampled_from([1, 2, 7, 150]),
    features=st.sampled_from([1, 3, 40]),
    scale=st.sampled_from([1e-30, 1e-3, 1, 1e25]),
    offset=st.sampled_from([0, 1e3, 1e6]),
    has_two_clouds=st.booleans(),
    is_on_a_grid=st.booleans(),
)
def test_the_search_is_exact(seed, k, features, scale, offset, has_two_clouds, is_on_a_grid):
    """Points far from the origin and close together are where the usual formula fails."""
    random = np.random.default_rng(seed)
    drawn = random.normal(size=(170, features))
    sides = random.choice([-1, 1], (170, 1)) if has_two_clouds else 1
    drawn = (scale * ((drawn.round() if is_on_a_grid else drawn) + offset * sides)).astype("f4")
    points, queries = drawn[:150], drawn[140:]
    squared = np.square(queries[:, None].astype(float) - points).sum(axis=2)
    expected = squared.argsort(axis=1, kind="stable")[:, :k]
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(nearest, "_SCORES", 37 * len(queries))
        patch.setattr(nearest, "_GROUPS", 5)
        patch.setattr(nearest, "BLOCK", 100)
        patch.setattr(nearest, "_FEW", 0)
        found, distances = nearest.Index(points, k).search(queries)
    assert np.array_equal(found, expected)
    assert np.array_equal(distances, np.take_along_axis(squared, expected, axis=1))


def test_a_large_index_is_searched_in_little_memory(load, tmp_path):
    points = np.random.default_rng(0).normal(size=(100_000, 4)).astype(np.float32)
    model = load(built_in.knn(tmp_path, points, np.arange(100_000), 1))
    body = built_in.dense(points[::100])
    tracemalloc.start()
    answer = model(body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    labels = [each["predicted_label"] for each in answer.json["predictions"]]
    assert labels == list(range(0, 100_000, 100))
    assert peak < 40e6  # All distances would take 400 MB.
