"""The history as the API shows it: the last minute, every name's counts, and one name's graphs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from .figures import Figures, total
from .history import DAY_S, FINEST_S, KEPT_S, SERVER, History, Key

_MINUTE_S = 60
_POINTS_IN_OVERVIEW = 60
# Errors that follow a pause of this length count as a new failure.
_QUIET_S = 600


def last_minute(history: History, key: Key, now: float) -> dict[int | None, dict[str, Any]]:
    """The traffic of each revision, and under None that of all together."""
    rows = list(history.rows(key, FINEST_S, _times(FINEST_S, _MINUTE_S + FINEST_S, now)))

    def traffic(revision: int | None) -> dict[str, Any]:
        own = [(at, each) for at, number, each in rows if revision in (None, number)]
        # A revision may be younger than a minute.
        since = min((at for at, _ in own), default=now)
        return total(each for _, each in own).traffic(max(now - since, 1))

    whole, revisions = traffic(None), {number for _, number, _ in rows}
    return {None: whole} | {e: traffic(e) if len(revisions) > 1 else whole for e in revisions}


def failing_since(history: History, key: Key, now: float) -> int | None:
    """Return when the current run of errors began, at the finest resolution kept, or None."""
    coarsest, *finer = sorted(KEPT_S, reverse=True)
    since, is_found = now, False
    for at in reversed(history.times_of_errors(key, coarsest, _times(coarsest, DAY_S, now))):
        if since - (at + coarsest) >= _QUIET_S:
            break
        since, is_found = at, True
    if not is_found:
        return None
    since, width = int(since), coarsest
    for step in finer:
        if since >= now - KEPT_S[step]:
            within = history.times_of_errors(key, step, range(since, since + width, step))
            since, width = min(within, default=since), step
    return since


def overview(history: History, keys: Iterable[Key], window_s: int, now: float) -> dict[str, Any]:
    step = _step(window_s)
    width = step * math.ceil(window_s / step / _POINTS_IN_OVERVIEW)
    times = _times(width, window_s, now)
    found = {key: {"requests": [0] * len(times), "errors": [0] * len(times)} for key in keys}
    for key, span, requests, errors in history.counts(step, times.start, width):
        if key in found and span < len(times):
            found[key]["requests"][span], found[key]["errors"][span] = requests, errors
    names: dict[Key, dict[str, Any]] = {}
    for key, counts in found.items():
        names[key] = counts | {
            "lastMinute": last_minute(history, key, now)[None],
            "failingSince": failing_since(history, key, now) if any(counts["errors"]) else None,
        }
    return {"now": now, "start": times.start, "stepS": width, "names": names}


def graphs(history: History, key: Key, window_s: int, now: float) -> dict[str, Any]:
    """A point for each step that has any figures, of the whole name and of each revision."""
    step = _step(window_s)
    times = _times(step, window_s, now)
    readings = Counter({at: f.sums["readings"] for at, _, f in history.rows(SERVER, step, times)})
    whole: defaultdict[int, Figures] = defaultdict(Figures)
    revisions: defaultdict[int, dict[int, Figures]] = defaultdict(dict)
    for at, revision, figures in history.rows(key, step, times):
        whole[at].add(figures)
        revisions[revision][at] = figures

    def point(figures: Figures, start: int, end: int, read: int) -> dict[str, Any]:
        return figures.traffic(max(min(end, now) - start, 1)) | figures.details(read)

    def graph(by_time: dict[int, Figures]) -> dict[str, Any]:
        first, end = min(by_time, default=times.start), max(by_time, default=times.start) + step
        return {
            "summary": point(
                total(by_time.values()), first, end, sum(readings[t] for t in by_time)
            ),
            "points": [
                {"at": at} | point(each, at, at + step, readings[at])
                for at, each in sorted(by_time.items())
            ],
        }

    return {
        "now": now,
        "start": times.start,
        "stepS": step,
        "failingSince": failing_since(history, key, now),
        **graph(whole),
        "revisions": [
            {"number": n or None, **graph(each)} for n, each in sorted(revisions.items())
        ],
    }


def _step(window_s: int) -> int:
    return min(step for step, kept_s in KEPT_S.items() if kept_s >= window_s)


def _times(step: int, window_s: int, now: float) -> range:
    """Return the start time of each step in the window. The last step is still in progress."""
    last = int(now // step * step)
    return range(last - step * (math.ceil(window_s / step) - 1), last + 1, step)
