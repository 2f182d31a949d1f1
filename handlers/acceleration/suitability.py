"""What every fast path needs in order to decline a model."""

import sys


class Unsuited(Exception):
    """A model keeps the stock path, for the reason given."""


def has_transformers_5() -> bool:
    return sys.modules["transformers"].__version__.startswith("5.")
