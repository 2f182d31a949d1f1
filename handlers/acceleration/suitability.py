"""What every fast path needs in order to decline a model, or to give it up later."""

import sys
from typing import Callable

OnDisabled = Callable[[str], None]  # is told why a fast path was turned off after its install


class Unsuited(Exception):
    """A model keeps the stock path, for the reason given."""


def has_transformers_5() -> bool:
    return sys.modules["transformers"].__version__.startswith("5.")
