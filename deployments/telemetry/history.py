"""A day of each name's figures, its latest failed and slow requests, and the unknown names.

They are in an SQLite file, which bounds the memory that they take, outlives control, and lets an
old and a new control write side by side. It is new whenever Ray starts, so its format may change.
"""

import json
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .figures import REPLICA_GAUGES, STAGES, Figures
from .reports import Report, ReportBatch
from .request_log import Event

Key = tuple[str, str]  # the kind and the name

# How long rows are kept at each resolution. Both numbers are in seconds.
KEPT_S = {5: 15 * 60, 60: 6 * 3600, 300: 24 * 3600}
FINEST_S, DAY_S = min(KEPT_S), max(KEPT_S.values())
SERVER: Key = "", ""  # The figures under this key count how often the gauges were read.
KEPT_EVENTS = 100  # per name, for each of errors, refusals and slow requests
KEPT_UNKNOWN_NAMES = 1000

# A row is too short to compress by itself, so zlib gets a dictionary of the common keys.
_NAMES = *STAGES, *REPLICA_GAUGES, "batches", "batched", "ready", "replicas", "wantedReplicas"
_USUAL_TEXT = "".join(f',"{name}":' for name in _NAMES).encode()

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS figures (
    step, at, kind, name, revision, requests, errors, data,
    PRIMARY KEY (step, at, kind, name, revision)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS events (id INTEGER PRIMARY KEY, kind, name, class, at, replica, data);
CREATE INDEX IF NOT EXISTS events_by_name ON events (kind, name, class, id);
CREATE TABLE IF NOT EXISTS unknown (name PRIMARY KEY, count, first_at, at, key, address);
CREATE TABLE IF NOT EXISTS senders (sender PRIMARY KEY, number, at);
"""


class History:
    """The SQLite history.

    Its methods block and raise `sqlite3.Error`, and one thread calls them.
    """

    def __init__(self, path: Path) -> None:
        path.touch(0o600)  # A traceback may contain a caller's data.
        self._db = sqlite3.connect(path, isolation_level="IMMEDIATE")
        self._db.executescript(_SCHEMA)

    def add(self, batch: ReportBatch, now: float) -> None:
        with self._db:
            is_new = self._db.execute(
                "INSERT INTO senders VALUES (?1, ?2, ?3) "
                "ON CONFLICT DO UPDATE SET number = ?2, at = ?3 WHERE number < ?2",
                (batch.sender, batch.number, now),
            ).rowcount
            if not is_new:
                return
            self._add_figures(
                # A sender's clock may be ahead.
                ((each.kind, each.name), each.revision, min(each.at, now), Figures.of_data(data))
                for each in batch.reports
                if (data := each.figures)
            )
            for report in batch.reports:
                self._add_events(report)
            self._db.executemany(
                "INSERT INTO unknown VALUES (?1, ?2, ?3, ?3, ?4, ?5) ON CONFLICT DO UPDATE "
                "SET count = count + ?2, at = ?3, key = ?4, address = ?5",
                [(e.name, e.count, e.at, e.key, e.address) for e in batch.unknown],
            )
            # Keep the most requested names, so that a scan of random names does not push them out.
            if batch.unknown:
                self._db.execute(
                    "DELETE FROM unknown WHERE name IN (SELECT name FROM unknown "
                    "ORDER BY count DESC, at DESC LIMIT -1 OFFSET ?)",
                    (KEPT_UNKNOWN_NAMES,),
                )

    def add_reading(self, gauges: dict[tuple[Key, int | None], Figures], now: float) -> None:
        """Adds one reading of all gauges, and removes what has grown old."""
        once = Figures()
        once.sums["readings"] = 1
        with self._db:
            for step, kept_s in KEPT_S.items():
                oldest = now - kept_s - step
                self._db.execute("DELETE FROM figures WHERE step = ? AND at < ?", (step, oldest))
            if int(now) % 60 < FINEST_S:
                for table in ("events", "unknown", "senders"):
                    self._db.execute(f"DELETE FROM {table} WHERE at < ?", (now - DAY_S,))
            parts = {**gauges, (SERVER, None): once}.items()
            self._add_figures((key, revision, now, each) for (key, revision), each in parts)

    def rows(self, key: Key, step: int, times: range) -> Iterator[tuple[int, int, Figures]]:
        """The time, the revision and the figures of each of a name's rows."""
        for at, revision, data in self._db.execute(
            "SELECT at, revision, data FROM figures WHERE step = ? AND kind = ? AND name = ? "
            "AND at IN (SELECT value FROM json_each(?))",
            (step, *key, json.dumps(list(times))),
        ):
            yield at, revision, Figures.of_data(_unpacked(data))

    def counts(self, step: int, start: int, width: int) -> Iterator[tuple[Key, int, int, int]]:
        """Yield each name's key, span index, requests and errors, in spans of `width` seconds."""
        for kind, name, *counts in self._db.execute(
            "SELECT kind, name, (at - ?2) / ?3 AS span, sum(requests), sum(errors) FROM figures "
            "WHERE step = ?1 AND at >= ?2 AND requests GROUP BY kind, name, span",
            (step, start, width),
        ):
            yield (kind, name), *counts

    def times_of_errors(self, key: Key, step: int, times: range) -> list[int]:
        found = self._db.execute(
            "SELECT DISTINCT at FROM figures WHERE step = ? AND kind = ? AND name = ? AND errors "
            "AND at IN (SELECT value FROM json_each(?)) ORDER BY at",
            (step, *key, json.dumps(list(times))),
        )
        return [at for (at,) in found]

    def events(self, key: Key, after: int = 0) -> list[Event]:
        """Return a name's events, oldest first.

        Each has its `number`, and the `replica` that logged it.
        """
        found = self._db.execute(
            "SELECT id, replica, data FROM events WHERE kind = ? AND name = ? AND id > ? "
            "ORDER BY id",
            (*key, after),
        )
        return [_unpacked(data) | {"number": n, "replica": replica} for n, replica, data in found]

    def unknown_names(self) -> list[dict[str, Any]]:
        fields = "name", "requests", "firstAt", "lastAt", "lastKey", "lastAddress"
        found = self._db.execute("SELECT * FROM unknown ORDER BY count DESC, at DESC")
        return [dict(zip(fields, row, strict=True)) for row in found]

    def _add_figures(self, parts: Iterable[tuple[Key, int | None, float, Figures]]) -> None:
        rows: defaultdict[tuple[Any, ...], Figures] = defaultdict(Figures)
        for key, revision, at, figures in parts:
            for step in KEPT_S:
                rows[step, int(at // step * step), *key, revision or 0].add(figures)
        for place, figures in rows.items():
            for (data,) in self._db.execute(
                "SELECT data FROM figures WHERE (step, at, kind, name, revision) = (?, ?, ?, ?, ?)",
                place,
            ):
                figures.add(Figures.of_data(_unpacked(data)))
            self._db.execute(
                "REPLACE INTO figures VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (*place, figures.requests, figures.errors, _packed(figures.as_data())),
            )

    def _add_events(self, report: Report) -> None:
        by_class: defaultdict[int, list[Event]] = defaultdict(list)
        for event in report.events:
            by_class[max(event["status"] // 100, 3)].append(event)
        for status_class, events in by_class.items():
            place = report.kind, report.name, status_class
            self._db.executemany(
                "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)",
                [(*place, report.at, report.replica, _packed(e)) for e in events[-KEPT_EVENTS:]],
            )
            self._db.execute(
                "DELETE FROM events WHERE id IN (SELECT id FROM events WHERE (kind, name, class) "
                "= (?, ?, ?) ORDER BY id DESC LIMIT -1 OFFSET ?)",
                (*place, KEPT_EVENTS),
            )


def _packed(value: Any) -> bytes:
    packer = zlib.compressobj(zdict=_USUAL_TEXT)
    return packer.compress(json.dumps(value, separators=(",", ":")).encode()) + packer.flush()


def _unpacked(data: bytes) -> Any:
    return json.loads(zlib.decompressobj(zdict=_USUAL_TEXT).decompress(data))
