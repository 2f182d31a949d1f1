"""Lets one job at a time write to an output, and frees the output of a job that was killed."""

import fcntl
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path

from ....configs import LoadError
from ....sources import SourceError
from ....sources.fetching import s3
from ....sources.places import Place
from .files import LOCK

log = logging.getLogger("rehost")

RENEW_S, EXPIRY_S = 2.0, 30.0
_MAX_OUTAGE_S = 600


class OutputInUse(LoadError):
    def __init__(self, output: Place, holder: str = "") -> None:
        super().__init__(
            f"Another job{holder and f' ({holder})'} is writing to {output.root}. "
            "Wait for it to end, or choose another --output."
        )


def held(output: Place) -> AbstractContextManager[Callable[[], None]]:
    """Yields a check to call before each change to the output. Both raise `OutputInUse`."""
    return _leased(output) if output.root.startswith("s3://") else _flocked(output)


@contextmanager
def _flocked(output: Place) -> Iterator[Callable[[], None]]:
    """The kernel frees the lock of a process that dies."""
    path = Path(output.address(LOCK))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise SourceError(f"{output.root} cannot be written to: {error.strerror}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A job that has just ended removed the file, and a lock on that file excludes nobody.
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise OutputInUse(output)
        except (BlockingIOError, FileNotFoundError):
            raise OutputInUse(output) from None
        except OSError as error:
            raise SourceError(f"{path} cannot be locked: {error.strerror}.") from None
        try:
            yield lambda: None
        finally:
            path.unlink(missing_ok=True)


@contextmanager
def _leased(output: Place) -> Iterator[Callable[[], None]]:
    lease = _Lease(output)
    lease.acquire()
    renewing = threading.Thread(target=lease.keep, daemon=True)
    renewing.start()
    try:
        yield lease.check
    finally:
        lease.ended.set()
        renewing.join(EXPIRY_S)  # After that long the lease has expired by itself.


class _Lease:
    """An S3 object that its holder keeps rewriting, each time only over its own last version.

    Another job watches whether the object changes, so no two machines' clocks are compared. The
    holder frees it by emptying it, which needs no right to delete.
    """

    def __init__(self, output: Place) -> None:
        name, self._key = s3.split(output.address(LOCK))
        self._output, self._bucket, self._id = output, s3.Bucket(name, {}), os.urandom(8).hex()
        self._etag: str | None = None
        self._renewed_at = 0.0
        self.ended = threading.Event()

    def acquire(self) -> None:
        if self._renew():
            return
        self._etag, holder = self._current()
        if holder:
            log.warning("%s is locked. Waiting to see whether its job runs.", self._output.root)
            expires_at = time.monotonic() + EXPIRY_S
            while holder and time.monotonic() < expires_at:
                time.sleep(RENEW_S / 4)
                etag, holder = self._current()
                if holder and etag != self._etag:
                    raise OutputInUse(self._output, holder["holder"])
                self._etag = etag
        if not self._renew():
            raise OutputInUse(self._output)

    def keep(self) -> None:
        while not self.ended.wait(RENEW_S):
            with suppress(SourceError):  # `check` holds back the job's writes meanwhile.
                if not self._renew():
                    self.ended.set()
                    return
        with suppress(SourceError):
            self._bucket.swap(self._key, b"", self._etag)

    def check(self) -> None:
        """Waits until the lease is recent enough that no other job can have taken it."""
        while not self.ended.is_set():
            if time.monotonic() - self._renewed_at < EXPIRY_S / 2:
                return
            if time.monotonic() - self._renewed_at > _MAX_OUTAGE_S:
                raise LoadError(f"The lock on {self._output.root} cannot be renewed. Run it again.")
            self.ended.wait(RENEW_S / 4)
        raise OutputInUse(self._output)

    def _renew(self) -> bool:
        began, this = time.monotonic(), f"process {os.getpid()} on {socket.gethostname()}"
        content = json.dumps({"id": self._id, "holder": this, "renewal": began})
        if etag := self._bucket.swap(self._key, content.encode(), self._etag):
            self._etag, self._renewed_at = etag, began
            return True
        # An earlier write of this job may have taken effect although its reply was lost.
        self._etag, holder = self._current()
        return holder.get("id") == self._id and self._renew()

    def _current(self) -> tuple[str | None, dict[str, str]]:
        """The ETag, and then what the object holds, which is therefore no older."""
        if not (found := self._bucket.find(self._key)):
            return None, {}
        with closing(self._bucket.open(self._key)) as file:
            return found.etag, json.loads(file.read() or "{}")
