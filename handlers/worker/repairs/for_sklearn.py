"""An estimator that another release saved may load and then answer wrongly, so it is refused.

Planning reads the release from a model's files. This check covers what planning cannot see, such
as a pickle inside a zip, or one that the script downloads.
"""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any

from ....configs import LoadError

checks_release = False


def repair(base: Any) -> None:
    original = base.BaseEstimator.__setstate__

    # scikit-learn's own warning would not do, since scripts turn warnings off.
    @wraps(original)
    def set_state(estimator: Any, state: Any) -> None:
        saved_by = isinstance(state, dict) and state.get("_sklearn_version")
        running = sys.modules["sklearn"].__version__
        if checks_release and saved_by and saved_by.split(".")[:2] != running.split(".")[:2]:
            raise LoadError(
                f"A {type(estimator).__name__} was saved by scikit-learn {saved_by}, and may "
                f"answer differently on {running}. Set `image` to the endpoint's, or add "
                f"scikit-learn=={saved_by} to the model's `requirements`."
            )
        original(estimator, state)

    base.BaseEstimator.__setstate__ = set_state
