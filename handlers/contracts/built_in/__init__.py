"""SageMaker's Linear Learner, K-Means, PCA, Factorization Machines and k-NN, in NumPy."""

from __future__ import annotations

from collections.abc import Mapping

from ....configs import ConfigError

# Each algorithm is known by the name of its image.
LINEAR, KMEANS, PCA, FACTORIZATION, KNN = ALGORITHMS = (
    "linear-learner",
    "kmeans",
    "pca",
    "factorization-machines",
    "knn",
)

# SageMaker does not publish how k-NN breaks ties or reports distances, so the user must choose.
TIES, DISTANCES = "REHOST_KNN_TIES", "REHOST_KNN_DISTANCES"
CHOICES = {TIES: ("smallest", "nearest"), DISTANCES: ("squared", "euclidean")}


def choice(env: Mapping[str, str], name: str) -> str:
    """Return the validated value of the variable `name`, or "" if it is not set."""
    if (value := env.get(name, "")) not in ("", *CHOICES[name]):
        raise ConfigError(f"args.env.{name} must be {' or '.join(CHOICES[name])}.")
    return value


def how_to_choose(name: str) -> str:
    values = " or ".join(CHOICES[name])
    return f"See what the old endpoint does, and set {name} in `env` to {values}."
