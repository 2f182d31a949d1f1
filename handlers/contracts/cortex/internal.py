"""A stand-in for `cortex_internal.lib.log`, the only Cortex module that predictors import."""

import logging

MODULES = {"cortex_internal.lib.log": {"logger": logging.getLogger("cortex")}}
