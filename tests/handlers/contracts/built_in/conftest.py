"""One model of each kind, with its answers worked out by the textbook's formula."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit, softmax
from support import built_in, local

FEATURES = 12


def _kinds():
    random = np.random.default_rng(0)

    def drawn(*shape):
        return random.normal(size=shape).astype(np.float32).astype(float)

    weight, bias, mean, points = drawn(FEATURES, 3), drawn(3), drawn(FEATURES), drawn(90, FEATURES)
    linear, factors, targets = drawn(FEATURES), drawn(FEATURES, 4) / 4, drawn(90)
    classes, one = (targets > 0) * 7.0, (weight[:, :1], bias[:1])

    def binary(z, threshold):
        return {"score": expit(z), "predicted_label": int(expit(z) > threshold)}

    def multiclass(z):
        return {"score": softmax(z).tolist(), "predicted_label": int(z.argmax())}

    def pairwise(x):
        pairs = combinations(range(FEATURES), 2)
        return 0.25 + x @ linear + sum(factors[i] @ factors[j] * x[i] * x[j] for i, j in pairs)

    def cluster(x):
        (found,) = cdist([x], points[:5])
        return {"closest_cluster": float(found.argmin()), "distance_to_cluster": found.min()}

    def five(x):
        return cdist([x], points)[0].argsort()[:5]

    b = built_in
    return {
        "linear-learner regressor": (b.linear, one, lambda x: {"score": (x @ weight + bias)[0]}),
        "linear-learner binary": (
            lambda folder: b.linear(folder, *one, "binary_classifier", threshold=0.2),
            (),
            lambda x: binary((x @ weight + bias)[0], 0.2),
        ),
        "linear-learner multiclass": (
            b.linear,
            (weight, bias, "multiclass_classifier"),
            lambda x: multiclass(x @ weight + bias),
        ),
        "kmeans": (b.kmeans, (points[:5],), cluster),
        "pca": (b.pca, (weight, mean), lambda x: {"projection": ((x - mean) @ weight).tolist()}),
        "pca uncentred": (b.pca, (weight,), lambda x: {"projection": (x @ weight).tolist()}),
        "factorization-machines regressor": (
            b.factorization,
            (0.25, linear, factors),
            lambda x: {"score": pairwise(x)},
        ),
        "factorization-machines binary": (
            b.factorization,
            (0.25, linear, factors, "binary_classifier"),
            lambda x: binary(pairwise(x), 0.5),
        ),
        "knn classifier": (
            b.knn,
            (points, classes, 5),
            lambda x: {"predicted_label": np.median(classes[five(x)])},
        ),
        "knn regressor": (
            b.knn,
            (points, targets, 5, "regressor"),
            lambda x: {"predicted_label": targets[five(x)].mean()},
        ),
    }


KINDS = _kinds()


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """A loaded model keeps no file open, so these outlive their folders."""
    found = {}
    for name, (save, values, answer) in KINDS.items():
        folder, algorithm = save(tmp_path_factory.mktemp("model"), *values), name.split()[0]
        image = f"382416733822.dkr.ecr.us-east-1.amazonaws.com/{algorithm}:1"
        with local.loaded(folder, image=image) as model:
            found[name] = SimpleNamespace(
                call=model, answer=answer, folder=folder, algorithm=algorithm
            )
    return found


@pytest.fixture(params=KINDS)
def kind(request, models):
    return models[request.param]


@pytest.fixture
def rows():
    """Half of the values are zero, and so is all of one row."""
    random = np.random.default_rng(1)
    found = random.normal(size=(80, FEATURES)) * (random.random((80, FEATURES)) < 0.5)
    found[[3, -1]] = 0
    return found.astype(np.float32).astype(float)
