"""The five algorithms' arithmetic. Sums are taken in float64, and results rounded to float32."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from copy import copy
from typing import Dict

import numpy as np

from ...errors import BadRequest, NotAcceptable
from . import DISTANCES, FACTORIZATION, KMEANS, KNN, LINEAR, PCA, TIES, choice, how_to_choose
from .nearest import Index
from .rows import Rows, Sparse, as_dense, as_sparse, product
from .saved import MULTICLASS, REGRESSOR, Saved
from .weights import Weights

Columns = Dict[str, np.ndarray]  # maps each key of a reply to an array with one element per row

_MIN_PROBABILITY = np.float32(1e-10)


class Model(ABC):
    outputs = 1  # roughly how many numbers the reply has per row
    # How many intermediate numbers `predict` needs per row, and per value in a row.
    per_row = per_entry = 1
    makes_dense = False

    @abstractmethod
    def __init__(self, saved: Saved, env: Mapping[str, str]) -> None: ...

    @abstractmethod
    def predict(self, rows: Rows) -> Columns: ...

    def verbose(self) -> Model:
        """Return the variant of this model that answers requests with `verbose=true`."""
        return self

    def check(self, columns: Columns) -> None:
        """Validate one request's results.

        It runs after the batch is split, so only that request fails.
        """
        if not all(np.isfinite(each).all() for each in columns.values()):
            raise BadRequest("The values are so large that the result overflows float32.")


class LinearLearner(Model):
    def __init__(self, saved: Saved, env: Mapping[str, str]) -> None:
        weights, self._saved = Weights(saved), saved
        # Training has already folded the feature normalisation into the weight and the bias.
        self._weight = weights.dense("arg:fc0_weight").astype(np.float64)
        self._bias = weights.dense("arg:fc0_bias")
        self.outputs = self.per_row = self.per_entry = self._bias.size

    def predict(self, rows: Rows) -> Columns:
        sums = product(rows, self._weight).astype(np.float32) + self._bias
        if self._saved.predictor_type == REGRESSOR:
            return {"score": sums[:, 0]}
        if self._saved.predictor_type == MULTICLASS:
            powers = np.exp(sums.astype(np.float64) - sums.max(axis=1, keepdims=True))
            scores = (powers / powers.sum(axis=1, keepdims=True)).astype(np.float32)
            scores = np.maximum(scores, _MIN_PROBABILITY)
            return {"score": scores, "predicted_label": scores.argmax(axis=1)}
        scores = _sigmoid(sums[:, 0])
        is_above = scores.astype(np.float64) > self._saved.settings["threshold"]
        return {"score": scores, "predicted_label": is_above.astype(int)}


class FactorizationMachine(Model):
    def __init__(self, saved: Saved, env: Mapping[str, str]) -> None:
        weights, self._is_regressor = Weights(saved), saved.predictor_type == REGRESSOR
        self._bias = float(weights.dense("arg:w0_weight")[0])
        self._linear, self._factors = weights.stored("arg:w1_weight"), weights.stored("arg:v")
        self.per_row = self.per_entry = saved.arrays["arg:v"].shape[1]

    def predict(self, rows: Rows) -> Columns:
        sparse = as_sparse(rows)
        linear, factors = _terms(sparse, *self._linear), _terms(sparse, *self._factors)
        own = linear[:, 0] - np.square(factors).sum(axis=1) / 2
        sums = self._bias + sparse.sums(own) + np.square(sparse.sums(factors)).sum(axis=1) / 2
        if self._is_regressor:
            return {"score": sums.astype(np.float32)}
        scores = _sigmoid(sums)
        return {"score": scores, "predicted_label": (scores >= 0.5).astype(int)}


class PrincipalComponents(Model):
    def __init__(self, saved: Saved, env: Mapping[str, str]) -> None:
        weights = Weights(saved)
        self._components = weights.dense("v").astype(np.float64)
        self.outputs = self.per_row = self.per_entry = self._components.shape[1]
        # Project the mean separately and subtract it later, so that sparse rows stay sparse.
        mean = weights.dense("mean") if "mean" in saved.arrays else np.zeros(saved.features)
        self._origin = product(mean.reshape(1, -1), self._components)

    def predict(self, rows: Rows) -> Columns:
        return {"projection": (product(rows, self._components) - self._origin).astype(np.float32)}


class KMeans(Model):
    makes_dense = True

    def __init__(self, saved: Saved, env: Mapping[str, str]) -> None:
        self._index, self._features = Index(Weights(saved).dense("0"), 1), saved.features
        self.per_row = self._index.numbers_per_row

    def predict(self, rows: Rows) -> Columns:
        nearest, squared = self._index.search(as_dense(rows, self._features))
        return {
            "closest_cluster": nearest[:, 0].astype(np.float32),
            "distance_to_cluster": np.sqrt(squared[:, 0]).astype(np.float32),
        }


class Neighbours(Model):
    makes_dense = True

    def __init__(self, saved: Saved, env: Mapping[str, str]) -> None:
        weights, self._saved, k = Weights(saved), saved, int(saved.settings["k"])
        points = weights.dense("points")
        self._index, self._labels = Index(points, k), weights.labels(len(points))
        self._ties, self._distances = choice(env, TIES), choice(env, DISTANCES)
        self.per_row, self._is_verbose = self._index.numbers_per_row, False
        self._verbose = copy(self)
        self._verbose._is_verbose, self._verbose.outputs = True, 2 * k

    def predict(self, rows: Rows) -> Columns:
        nearest, squared = self._index.search(as_dense(rows, self._saved.features))
        labels = self._labels[nearest]
        is_regressor = self._saved.predictor_type == REGRESSOR
        found = {"predicted_label": labels.mean(axis=1) if is_regressor else self._vote(labels)}
        if not self._is_verbose:
            return found
        distances = squared if self._distances == "squared" else np.sqrt(squared)
        return {**found, "distances": distances.astype(np.float32), "labels": labels}

    def verbose(self) -> Model:
        if not self._distances:
            raise NotAcceptable(
                "Whether SageMaker's verbose distances are squared is not published. "
                f"{how_to_choose(DISTANCES)}"
            )
        return self._verbose

    def check(self, columns: Columns) -> None:
        if (is_tied := np.isnan(columns["predicted_label"])).any():
            raise BadRequest(
                f"The vote of row {is_tied.argmax() + 1}'s neighbours is tied, and which label "
                f"SageMaker then takes is not published. {how_to_choose(TIES)}"
            )
        super().check(columns)

    def _vote(self, labels: np.ndarray) -> np.ndarray:
        """Return the most common label of each row, or NaN for a tie if no tie rule is set."""
        ordered, places = np.sort(labels, axis=1), np.arange(labels.shape[1])
        is_first = np.ones(labels.shape, bool)
        is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
        earlier_equals = places - np.maximum.accumulate(places * is_first, axis=1)
        is_winner = earlier_equals == earlier_equals.max(axis=1, keepdims=True)
        winners = ordered[np.arange(len(labels)), is_winner.argmax(axis=1)]
        is_tied = is_winner.sum(axis=1) > 1
        if self._ties == "nearest":
            winners[is_tied] = [
                Counter(row).most_common(1)[0][0] for row in labels[is_tied].tolist()
            ]
        elif not self._ties:
            winners[is_tied] = np.nan
        return winners


def _sigmoid(sums: np.ndarray) -> np.ndarray:
    return (1 / (1 + np.exp(-sums.astype(np.float64)))).astype(np.float32)


def _terms(rows: Sparse, stored: np.ndarray, row_numbers: np.ndarray | None) -> np.ndarray:
    """Multiply each value by its feature's row of a weight matrix.

    If the matrix is row-sparse, `row_numbers` lists the rows in `stored`, and the others are zero.
    """
    values, places = rows.values.astype(np.float64), rows.columns
    if not len(stored):
        return np.zeros((len(values), stored.shape[1]))
    if row_numbers is not None:
        places = np.minimum(row_numbers.searchsorted(rows.columns), len(row_numbers) - 1)
        values *= row_numbers[places] == rows.columns
    return stored[places] * values[:, None]


MODELS: dict[str, type[Model]] = {
    LINEAR: LinearLearner,
    KMEANS: KMeans,
    PCA: PrincipalComponents,
    FACTORIZATION: FactorizationMachine,
    KNN: Neighbours,
}
