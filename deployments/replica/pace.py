"""Estimates from a replica's recent requests what it can still finish in time."""

import heapq
import math
from collections import deque
from itertools import islice, pairwise

# The queue is filled to this share of `timeout_s`, which leaves a margin for a poor estimate.
_FILLED = 0.75
# A backlog's rate is trusted once it has lasted this share of `timeout_s` and this many requests.
_TRUSTED_SHARE, _TRUSTED_COUNT = 0.1, 3
_SAMPLES, _MOST_GAPS = 32, 4096
_ESTIMATE_EVERY_S = 0.05


class Pace:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._durations: deque[float] = deque(maxlen=_SAMPLES)
        # When requests finished, since the replica was last idle.
        self._ends: deque[float] = deque(maxlen=_MOST_GAPS)
        self._busy_since = 0.0
        self._each_s, self._estimated_at = 0.0, -math.inf
        self._overloaded_until = -math.inf
        self._proven_batch = 0
        self.batch_limit = math.inf

    def restart(self, now: float) -> None:
        """Forget the earlier backlog's rate, since its requests may have been of another kind."""
        self._ends.clear()
        self._ends.append(now)
        self._busy_since, self._each_s = now, 0

    def finished(self, now: float) -> None:
        self._ends.append(now)

    def answered(self, seconds: float, batch: int) -> None:
        """Note that a request took `seconds` from when it began, in a batch of size `batch`."""
        self._durations.append(seconds)
        # A batch may take as long as its items would one by one, so size it for a third of the
        # timeout.
        fitting = math.ceil(batch * self._timeout_s / 3 / max(seconds, 1e-6))
        was_in_time = seconds <= self._timeout_s / 2
        self._proven_batch = max(self._proven_batch, batch) if was_in_time else 0
        self.batch_limit = max(fitting, self._proven_batch)

    def admits(self, ahead: int, now: float) -> bool:
        """Whether a request behind that many others would be answered in time."""
        allowed_s = self._timeout_s * _FILLED
        # Try the mean first: the estimate costs more, and is never higher.
        if ahead * self._mean_gap() <= allowed_s:
            return True
        if now - self._estimated_at > _ESTIMATE_EVERY_S:
            self._each_s, self._estimated_at = self._seconds_each(), now
        if ahead * self._each_s <= allowed_s:
            return True
        self.note_overload(now)
        return False

    def note_overload(self, now: float) -> None:
        self._overloaded_until = now + self._timeout_s

    def needed_s(self, now: float) -> float:
        """The least time that a request must have left to be worth starting."""
        if len(self._durations) < _TRUSTED_COUNT:
            return 0
        if now > self._overloaded_until:
            # Use only this backlog's requests, since its batches are fuller than at quiet times.
            needed = min(
                islice(reversed(self._durations), max(len(self._ends) - 1, _TRUSTED_COUNT))
            )
        else:
            # Do not start a request that may miss its deadline: it would delay one that will not.
            needed = sorted(self._durations)[int(len(self._durations) * 0.9) - 1]
        return min(needed * 1.1, self._timeout_s * 0.9)

    def _mean_gap(self) -> float:
        """The mean time between the ends of requests, or 0 if the backlog is too short to tell."""
        ends = self._ends
        if len(ends) <= _TRUSTED_COUNT:
            return 0
        if ends[-1] - self._busy_since < self._timeout_s * _TRUSTED_SHARE:
            return 0
        while len(ends) > _SAMPLES and ends[-1] - ends[1] > self._timeout_s:
            ends.popleft()
        return (ends[-1] - ends[0]) / (len(ends) - 1)

    def _seconds_each(self) -> float:
        ends = self._ends
        # One slow request says little about the rest, so replace the longest gap with the second
        # longest.
        longest, second = heapq.nlargest(2, (b - a for a, b in pairwise(ends)))
        return (ends[-1] - ends[0] - longest + second) / (len(ends) - 1)
