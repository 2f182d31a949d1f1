"""Ends a forked process without running the clean-up code that it inherited from its parent."""

from __future__ import annotations

import os
import traceback
from typing import NoReturn


def exit_on(error: BaseException) -> NoReturn:
    """Exit with the status that Python gives when nothing catches `error`."""
    code = error.code if isinstance(error, SystemExit) else error
    try:
        if code is error:
            traceback.print_exception(type(error), error, error.__traceback__)
    finally:
        os._exit(code if isinstance(code, int) else int(code is not None))
