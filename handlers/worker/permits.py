"""Lets a replica take back the calls that a worker has not begun, even if the worker is frozen.

For an unbatched worker, the replica adds one permit to a semaphore with each call. The worker must
take a permit before it begins its next call, and the replica takes permits to withdraw calls. The
kernel gives each permit to one taker, so no call runs in two workers.
"""

from __future__ import annotations

import io
import os
import sys


class Permits(io.FileIO):
    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        super().__init__(descriptor, "r+")

    def give(self, count: int) -> None:
        self.write(count.to_bytes(8, sys.byteorder))

    def take(self) -> bool:
        return bool(self.read(8))
