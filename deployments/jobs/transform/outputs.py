"""A transform's output files, and the record of what made each of them.

An entry holds the job's digest and the fingerprints of an input and its output. An entry can never
become wrong, so a kill between any two writes can only cause a file to be redone.
"""

import io
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from ....configs import LoadError
from ....sources import SourceError
from ....sources.errors import NoCredentials, Outage
from ....sources.places import Place
from . import files, locking
from .files import RECORD, InputFile

log = logging.getLogger("rehost")

VERSION = 2
_SAVE_EVERY_S = 1.0

Entries = dict[str, dict[str, str] | None]  # by the input's name; None for a file that failed


@contextmanager
def opened(place: Place, job_digest: str) -> Iterator["Outputs"]:
    """Raises `OutputInUse` while another job writes there."""
    with locking.held(place) as check_lock:
        outputs, ended = Outputs(place, job_digest, check_lock), threading.Event()
        saving = threading.Thread(target=outputs.keep_saving, args=(ended,), daemon=True)
        saving.start()
        try:
            yield outputs
        finally:
            ended.set()
            saving.join()
            try:
                outputs.save()
            except SourceError as error:
                log.warning("%s So the next run may redo files.", error)


class Outputs:
    def __init__(self, place: Place, job_digest: str, check_lock: Callable[[], None]) -> None:
        self._place, self._job, self._check_lock = place, job_digest, check_lock
        self._entries = self._recorded()
        self._saved = dict(self._entries)
        self.unremoved: dict[str, str] = {}  # why an old output could not be deleted, by name

    def unfinished(self, inputs: Sequence[InputFile]) -> list[InputFile]:
        """Return the files still to do.

        Earlier failures come last, so they cannot stop every run early.
        """
        todo = [
            file
            for file, is_done in zip(inputs, files.in_threads(self._is_done, inputs), strict=True)
            if not is_done
        ]
        return sorted(todo, key=lambda file: self._entries.get(file.name, {}) is None)

    def count_others(self, inputs: Sequence[InputFile]) -> int:
        """How many outputs another job made there, from files that this job does not have."""
        names = {file.name for file in inputs}
        keys = [
            f"{name}.out"
            for name, entry in self._entries.items()
            if entry and entry["job"] != self._job and name not in names
        ]
        return sum(files.in_threads(self._exists, keys))

    def discard(self, inputs: Sequence[InputFile]) -> None:
        def remove(file: InputFile) -> None:
            # Keep the None that marks a failure, in case this job stops.
            if self._entries.get(file.name):
                del self._entries[file.name]
            try:
                if self._exists(file.output_key):
                    self._check_lock()
                    self._place.delete(file.output_key)
            except SourceError as error:  # The new output may still overwrite it.
                self.unremoved[file.name] = str(error)

        files.in_threads(remove, inputs)

    def write(self, file: InputFile, content: IO[bytes], content_type: str | None) -> None:
        self._check_lock()
        self._place.write(file.output_key, content, content_type)
        self.unremoved.pop(file.name, None)
        with suppress(SourceError):  # Without an entry, the next run redoes the file.
            made = files.fingerprint(self._place, file.output_key)
            self._check_lock()  # If the lock was lost, `made` may be another job's output.
            self._entries[file.name] = self._entry(file, made)

    def note_failure(self, name: str) -> None:
        self._entries[name] = None

    def save(self) -> None:
        if (entries := dict(self._entries)) != self._saved:
            self._check_lock()
            record = json.dumps({"version": VERSION, "files": entries}).encode()
            self._place.write(RECORD, io.BytesIO(record), "application/json")
            self._saved = entries

    def keep_saving(self, ended: threading.Event) -> None:
        """A large record is saved less often, so that saving takes a small share of the time."""
        took_s = 0.0
        while not ended.wait(max(_SAVE_EVERY_S, 20 * took_s)):
            began = time.monotonic()
            with suppress(LoadError):  # The final save reports the error.
                self.save()
            took_s = time.monotonic() - began

    def _entry(self, file: InputFile, output: str) -> dict[str, str]:
        return {"job": self._job, "input": file.fingerprint, "output": output}

    def _is_done(self, file: InputFile) -> bool:
        entry = self._entries.get(file.name)
        if entry and entry == self._entry(file, entry["output"]):
            with _unless_absent():
                return files.fingerprint(self._place, file.output_key) == entry["output"]
        return False

    def _exists(self, key: str) -> bool:
        with _unless_absent():
            return bool(self._place.find(key))
        return False

    def _recorded(self) -> Entries:
        """Read the record. Version 1 had no fingerprints, so all its files are redone."""
        with _unless_absent(), suppress(ValueError, KeyError, TypeError, AttributeError):
            record = json.loads(self._place.read(RECORD) or b"")
            if record["version"] == VERSION:
                return {
                    name: entry and {key: entry[key] for key in ("job", "input", "output")}
                    for name, entry in record["files"].items()
                }
        return {}


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Treat a refusal as a missing file.

    Without permission to list the bucket, S3 answers 403 for a key that does not exist.
    """
    try:
        yield
    except (Outage, NoCredentials):
        raise
    except SourceError:
        pass
