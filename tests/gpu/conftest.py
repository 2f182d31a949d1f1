"""These need a GPU, and no Ray. `make test-gpu` runs them."""

import sys
from functools import partial
from importlib.util import find_spec, module_from_spec

import pytest
import torch
from rehost.handlers.worker.placement import Placement

# The package's `__init__` imports Ray, which its queue and workers do without.
sys.modules.setdefault("rehost.deployments", module_from_spec(find_spec("rehost.deployments")))


def pytest_configure():
    if not torch.cuda.is_available():
        raise pytest.UsageError("torch finds no GPU here.")


@pytest.fixture
def load(load):
    return partial(load, on_gpu=True)


@pytest.fixture
def spawn(spawn):
    return lambda source, gpus=1, **args: spawn(source, Placement("test", 2, gpus), **args)
