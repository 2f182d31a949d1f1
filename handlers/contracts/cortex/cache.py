"""A cache of model versions on disk and in memory. It evicts before loading, to stay in bounds."""

from __future__ import annotations

import itertools
import logging
import math
import shutil
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import RequestError, summary
from .storage import Storage
from .versions import Version, stamp_of

log = logging.getLogger("rehost")

_RETRY_BROKEN_S = 30
_HELPER_TIMEOUT_S = 30


class BrokenVersion(RequestError):
    pass


@dataclass
class _Entry:
    folder: Path
    model: Any = None
    loaded: bool = False
    proven: bool = False  # whether the model has ever loaded successfully
    busy: bool = False  # whether a thread is fetching or loading the model
    users: set[int] = field(default_factory=set)  # the threads that are using the model

    @property
    def is_free(self) -> bool:
        return not (self.busy or self.users)


class ModelCache:
    def __init__(
        self,
        storage: Storage,
        folder: Path,
        load: Callable[[Path, Version], Any],
        memory_size: int | None,
        disk_size: int | None,
        settle_s: float,
    ) -> None:
        self._settle_s = settle_s
        self._holders: set[int] = set()  # threads that are serving a request
        self._storage, self._folder, self._load = storage, folder, load
        self._memory_size, self._disk_size = memory_size or math.inf, disk_size or math.inf
        self._entries: OrderedDict[Version, _Entry] = OrderedDict()  # least recently used first
        self._broken: dict[Version, tuple[float, str]] = {}
        self._changed = threading.Condition()
        self._numbers = itertools.count()

    def get(self, version: Version, *, load: bool = True) -> Any:
        """Return the model, loading it if needed. Inside `holding`, it cannot then be evicted."""
        asked_at = time.monotonic()
        with self._changed:
            while True:
                retry_at, reason = self._broken.get(version, (0, ""))
                if time.monotonic() < retry_at:
                    raise BrokenVersion(reason)
                entry = self._entries.get(version)
                if entry and not load:
                    return None
                if entry and entry.loaded:
                    return self._use(version)
                if not (entry and entry.busy) and self._make_room(version):
                    break
                self._wait(asked_at, for_load=bool(entry and entry.busy))
            entry = self._entries.setdefault(
                version, _Entry(self._folder / str(next(self._numbers)))
            )
            entry.busy = True
        try:
            if not entry.folder.exists():
                self._fetch(version, entry.folder)
            model = self._load(entry.folder, version) if load else None
        except BaseException as error:
            reason = f"model {version.name} of version {version.number} cannot be loaded: "
            reason += summary(error)
            log.error("%s", reason, exc_info=error)
            with self._changed:
                self._broken[version] = time.monotonic() + _RETRY_BROKEN_S, reason
                self._remove(version)
                self._changed.notify_all()
            raise BrokenVersion(reason) from error
        with self._changed:
            entry.model, entry.loaded, entry.proven, entry.busy = model, load, load, False
            self._changed.notify_all()
            return self._use(version) if load else None

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Protect the models that this thread gets from eviction until the block ends.

        Other threads, such as those a predictor starts, protect nothing: they would never release
        it.
        """
        self._holders.add(threading.get_ident())
        try:
            yield
        finally:
            self._holders.discard(threading.get_ident())
            self._release()

    def _wait(self, since: float, for_load: bool) -> None:
        # A thread that a predictor started must time out: its request may hold every slot of the
        # cache while waiting for this thread.
        is_helper = threading.get_ident() not in self._holders
        if is_helper and not for_load and time.monotonic() - since > _HELPER_TIMEOUT_S:
            raise RequestError("Every model in the cache is in use. Raise cache_size.")
        if not self._release():  # Waiting while holding other models could deadlock.
            self._changed.wait(1)

    def _release(self) -> bool:
        """Release the models that this thread holds, and return whether there were any."""
        thread = threading.get_ident()
        with self._changed:
            held = [entry for entry in self._entries.values() if thread in entry.users]
            for entry in held:
                entry.users.remove(thread)
            if held:
                self._changed.notify_all()
            return bool(held)

    def earlier_states(self, version: Version) -> list[Version]:
        """Return the cached copies of this version from before its files changed.

        The most recently used copy comes first.
        """
        with self._changed:
            return [
                v
                for v in reversed(self._entries)
                if v != version and (v.name, v.number) == (version.name, version.number)
            ]

    def forget_all_but(self, current: Collection[Version]) -> None:
        """Drop versions that no longer exist, and outdated copies whose replacement has loaded."""
        successors = {(version.name, version.number): version for version in current}
        with self._changed:
            for version, entry in list(self._entries.items()):
                successor = successors.get((version.name, version.number))
                replaced = (
                    successor != version
                    and successor in self._entries
                    and self._entries[successor].proven
                )
                if entry.is_free and (successor is None or replaced):
                    self._remove(version)
            self._broken = {v: fault for v, fault in self._broken.items() if v in current}

    def _use(self, version: Version) -> Any:
        self._entries.move_to_end(version)
        self._entries[version].users |= self._holders & {threading.get_ident()}
        return self._entries[version].model

    def _make_room(self, version: Version) -> bool:
        # Evict this model's other versions last: they are the fallback if this one is broken.
        free = sorted(
            (v for v, e in self._entries.items() if e.is_free), key=lambda v: v.name == version.name
        )
        if sum(entry.loaded or entry.busy for entry in self._entries.values()) >= self._memory_size:
            victim = next((self._entries[v] for v in free if self._entries[v].loaded), None)
            if victim is None:
                return False
            victim.model, victim.loaded = None, False
        if version not in self._entries and len(self._entries) >= self._disk_size:
            if not free:
                return False
            self._remove(min(free, key=lambda v: (v.name == version.name, self._entries[v].loaded)))
        return True

    def _fetch(self, version: Version, folder: Path) -> None:
        stamp = version.stamp
        # If the files changed since they were listed, an upload may be under way. Wait for it to
        # end.
        while (files := self._storage.files(version.address)) and stamp_of(files) != stamp:
            stamp = stamp_of(files)
            time.sleep(self._settle_s)
        if not files:
            raise FileNotFoundError(version.address)
        self._storage.download(version.address, files, folder)

    def _remove(self, version: Version) -> None:
        shutil.rmtree(self._entries.pop(version).folder, ignore_errors=True)
