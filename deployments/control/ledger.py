"""The records in memory, kept in step with the store for as long as this process has its lock."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ...handlers.errors import Unavailable
from . import documents
from .records import Key, Record, Records
from .resources import Resources
from .store import Store, StoreError

log = logging.getLogger("rehost")

Result = TypeVar("Result")

_REREAD_S = 5


class Ledger:
    """The in-memory copy of the store. Its methods block, and only one thread may call them."""

    def __init__(self, store: Store, may_lock: bool = True) -> None:
        self.store, self.may_lock = store, may_lock
        self.records: Records = {}
        self.resources: Resources = {}  # always identical to what is stored
        self.is_owner = False  # whether this process holds the store's lock, and so may write
        self.is_loaded = False
        self._stored: Records = {}
        self._unreadable: dict[Key | str, str] = {}
        self._marked: set[Key] = set()
        self._lock_error: str | None = None
        self._read_at = -float("inf")

    @property
    def error(self) -> str | None:
        """Why changes are refused."""
        return self._lock_error or next(iter(self._unreadable.values()), None)

    @property
    def is_whole(self) -> bool:
        """Whether the whole store has been read, so that a missing name really does not exist."""
        return self.is_loaded and not self._unreadable

    def why_unknown(self, key: Key) -> str | None:
        """Return why the store cannot say what a name should run. Such a name is left unchanged."""
        if not self.is_loaded:
            return self.error
        return self._unreadable.get(key) if key in self._marked else None

    def unknown(self) -> list[Key]:
        return [key for key in self._marked if key in self._unreadable]

    def sync(self) -> bool:
        """Takes the lock if it is free, and reads the store if another may have changed it.

        Returns whether anything is different.
        """
        was_owner, before = self.is_owner, (self.error, self._stored)
        try:
            if was_owner:
                self.store.check()
            elif self.may_lock:
                self.store.acquire()
            else:
                raise StoreError("The config's first ingress makes all changes. Send them there.")
            self.is_owner, self._lock_error = True, None
        except StoreError as error:
            self._give_up(error)
        is_in_doubt = not self.is_owner or self._unreadable
        if self.is_owner > was_owner or (is_in_doubt and self._is_old):
            try:
                self._read()
            except StoreError as error:
                self._give_up(error)
        return (self.is_owner, self.error, self._stored) != (was_owner, *before)

    def change(self, work: Callable[[Records], Result]) -> Result:
        """Apply a user's change to a copy of the records, which takes effect once it is stored."""
        return self.change_both(lambda records, _: work(records))

    def change_both(
        self, work: Callable[[Records, Resources], Result], is_conclusion: bool = False
    ) -> Result:
        """Apply a change to both the records and the resources.

        A resource notes that a change of records is in progress. So resources are written first
        when a change starts, and last when it concludes. A crash between the writes then loses no
        change.
        """
        if self.error:
            raise Unavailable(f"No change can be made. {self.error}")
        draft = {key: record.model_copy(deep=True) for key, record in self.records.items()}
        result = work(draft, resources := dict(self.resources))
        try:
            if not is_conclusion:
                self._write_resources(resources)
            self._write(draft)
            self._write_resources(resources)
        except StoreError as error:
            self._give_up(error)
            self.records |= {k: each for k, each in draft.items() if each == self._stored.get(k)}
            raise Unavailable(
                f"The change may not have been stored: see `rehost history`. {error}"
            ) from None
        self.records = draft
        return result

    def save(self) -> None:
        """Store the reconciler's changes.

        A failed write is safe, since they can be derived again.
        """
        try:
            if self.is_owner:
                self._write(self.records)
        except StoreError as error:
            self._give_up(error)

    def close(self) -> None:
        self.is_owner = self.may_lock = False
        with suppress(StoreError):
            self.store.release()

    @property
    def _is_old(self) -> bool:
        return time.monotonic() - self._read_at > _REREAD_S

    def _give_up(self, error: StoreError) -> None:
        """Release the lock, so that the store is read again: a failed write may have succeeded."""
        if self.is_owner:
            log.error("%s", error)
            with suppress(StoreError):
                self.store.release()
        self.is_owner, self._lock_error = False, str(error)

    def _read(self) -> None:
        self._read_at = time.monotonic()
        found, problems = self.store.read()
        stored: Records = {}
        resources: Resources = {}
        unreadable: dict[Key | str, str] = {}
        marked: set[Key] = set()
        for name in [*found, *problems]:
            key, is_mark = documents.parse_key(name) or (None, False)
            if key and is_mark:
                marked.add(key)
            if name in problems:
                unreadable[key if key and not is_mark else name] = problems[name]
                continue
            try:
                if key and not is_mark:
                    stored[key] = documents.from_document(key, found[name])
                elif resource := documents.parse_resource_key(name):
                    resources[resource] = documents.to_resource(resource, found[name])
            except ValueError as error:
                unreadable[key or name] = (
                    f"The record {name!r} in {self.store.address} cannot be read ({error}). "
                    "Restore it, or delete it to forget that name's history."
                )
        for problem in set(unreadable.values()) - set(self._unreadable.values()):
            log.error("%s", problem)
        # Keep the reconciler's unsaved changes, unless the stored record has changed meanwhile. So
        # a name whose record is unreadable follows the Serve config, with its history in memory.
        kept = {
            key: record
            for key, record in self.records.items()
            if stored.get(key) == self._stored.get(key)
            and not (key in unreadable and key in marked)
        }
        self.records = {key: each.model_copy(deep=True) for key, each in stored.items()} | kept
        self._stored, self._unreadable, self._marked = stored, unreadable, marked
        self.resources, self.is_loaded = resources, True

    def _write(self, records: Records) -> None:
        for key, record in records.items():
            if key not in self._unreadable and record != self._stored.get(key):
                self._write_one(key, record)
        for key in self._stored.keys() - records.keys():
            self.store.delete(documents.key_of(key))
            del self._stored[key]
            self._unmark(key)

    def _write_resources(self, resources: Resources) -> None:
        for key, resource in resources.items():
            if resource is not self.resources.get(key):
                self.store.write(documents.key_of_resource(key), documents.of_resource(resource))
                self.resources[key] = resource
        for key in self.resources.keys() - resources.keys():
            self.store.delete(documents.key_of_resource(key))
            del self.resources[key]

    def _write_one(self, key: Key, record: Record) -> None:
        # Write the marker first and delete it last, so that a crash never leaves an override
        # unmarked.
        needs_mark = record.overrides_file or bool(record.serving and not record.follows_file)
        if needs_mark and key not in self._marked:
            self.store.write(documents.mark_of(key), {})
            self._marked.add(key)
        document = documents.to_document(record, self.store.can_keep_secrets)
        self.store.write(documents.key_of(key), document)
        self._stored[key] = record.model_copy(deep=True)
        if not needs_mark:
            self._unmark(key)

    def _unmark(self, key: Key) -> None:
        if key in self._marked and documents.mark_of(key) not in self._unreadable:
            self.store.delete(documents.mark_of(key))
            self._marked.remove(key)
