"""Lets one job at a time write to an output, and frees the output of a job that was killed."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ....configs import LoadError
from ....sources.errors import InUse, Outage
from ....sources.places import Lock, Place, lease
from .files import LOCK

log = logging.getLogger("rehost")

EXPIRY_S = 30.0


class OutputInUse(LoadError):
    def __init__(self, output: Place, holder: str = "") -> None:
        super().__init__(
            f"Another job{holder and f' ({holder})'} is writing to {output.root}. "
            "Wait for it to end, or choose another --output."
        )


@contextmanager
def held(output: Place) -> Iterator[Callable[[], None]]:
    """Lock the output, and yield a check to call before each change to it.

    Both the locking and the check raise `OutputInUse` if another job has the lock.
    """
    lock = output.lock(LOCK, EXPIRY_S)
    _acquire(lock, output)
    try:
        yield partial(_check, lock, output)
    finally:
        lock.release()


def _acquire(lock: Lock, output: Place) -> None:
    """Acquire the lock. Wait only while its holder may be a killed job whose lease will expire."""
    has_warned = False
    while True:
        try:
            return lock.acquire()
        except InUse as error:
            if not error.may_expire:
                raise OutputInUse(output, error.holder) from None
        if not has_warned:
            log.warning("%s is locked. Waiting to see whether its job runs.", output.root)
            has_warned = True
        time.sleep(lease.RENEW_S / 4)


def _check(lock: Lock, output: Place) -> None:
    """Waits out an outage of S3, during which another job may take the lock."""
    while True:
        try:
            return lock.check()
        except InUse:
            raise OutputInUse(output) from None
        except Outage:
            time.sleep(lease.RENEW_S / 4)
