"""Runs a Module on any number of rows, and tests whether batching changes a row's result."""

from __future__ import annotations

from typing import Any

import mxnet
import numpy as np

mx: Any = mxnet


def forward(module: Any, rows: np.ndarray) -> list[np.ndarray]:
    module.forward(mx.io.DataBatch([mx.nd.array(rows)]), is_train=False)
    return [output.asnumpy() for output in module.get_outputs()]


def holds_for(module: Any, bound: tuple[int, ...]) -> bool:
    """Probe whether the graph can be batched: it must not fix its batch size or mix rows."""
    rows = np.random.default_rng(0).random((3, *bound[1:]), np.float32)
    try:
        together = forward(module, rows)
        alone = zip(*(forward(module, row[None]) for row in rows))
        return all(
            len(joined) == len(rows)
            and joined.shape == (each := np.concatenate(pieces)).shape
            and np.allclose(joined, each, rtol=0, atol=1e-4)
            for joined, pieces in zip(together, alone)
        )
    except Exception:
        return False
    finally:
        module.reshape([(module.data_names[0], bound)])
