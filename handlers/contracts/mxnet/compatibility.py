"""Lets MXNet 1.9.1, its last release, import on numpy 2."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf, nan
from types import ModuleType
from typing import Any, NoReturn

from ....configs import LoadError

_CONSTANTS = {
    "bool": bool,
    "PZERO": 0.0,
    "NZERO": -0.0,
    "PINF": inf,
    "Inf": inf,
    "NINF": -inf,
    "NAN": nan,
    "NaN": nan,
}
# MXNet looks these functions up on import, but does not call them.
_FUNCTIONS = (
    "alltrue", "sometrue", "product", "round_", "in1d", "msort", "trapz",
    "mirr", "npv", "pmt", "ppmt", "pv", "rate",
)  # fmt: skip


def _removed(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "This function needs numpy 1: set `requirements: [auto, numpy==1.23.5]`."
    )


@contextmanager
def old_numpy_names(_: ModuleType | None) -> Iterator[None]:
    import numpy

    names: Any = vars(numpy)
    added = {
        k: v
        for k, v in {**_CONSTANTS, **dict.fromkeys(_FUNCTIONS, _removed)}.items()
        if k not in names
    }
    names.update(added)
    try:
        yield
    except OSError as error:
        raise LoadError(
            f"MXNet cannot load its native library ({error}). On Debian or Ubuntu, run: "
            "apt-get install libgomp1 libquadmath0"
        ) from None
    finally:
        for name in added:
            del names[name]
