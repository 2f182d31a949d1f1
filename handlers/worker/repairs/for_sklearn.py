"""An estimator that another release saved may load and then answer wrongly, so it is refused.

Planning reads the release from a model's files. This check covers what planning cannot see, such
as a pickle inside a zip, or one that the script downloads.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from ....configs import LoadError

_refusals: list[LoadError] | None = None  # None while any release is accepted


@contextmanager
def checking(is_wanted: bool) -> Iterator[None]:
    """Refuse estimators saved by another release, even if the script catches the error."""
    global _refusals
    _refusals = [] if is_wanted else None
    yield
    if _refusals:
        raise _refusals[0]


def repair(base: Any) -> None:
    original = base.BaseEstimator.__setstate__

    # scikit-learn's own warning would not do, since scripts turn warnings off.
    @wraps(original)
    def set_state(estimator: Any, state: Any) -> None:
        saved_by = isinstance(state, dict) and state.get("_sklearn_version")
        running = sys.modules["sklearn"].__version__
        if _refusals is not None and saved_by and saved_by.split(".")[:2] != running.split(".")[:2]:
            refusal = LoadError(
                f"A {type(estimator).__name__} was saved by scikit-learn {saved_by}, and may "
                f"answer differently on {running}. Set `image` to the endpoint's, or "
                f"`requirements: [auto, scikit-learn=={saved_by}]`."
            )
            _refusals[:] = [refusal]
            raise refusal
        original(estimator, state)

    base.BaseEstimator.__setstate__ = set_state
