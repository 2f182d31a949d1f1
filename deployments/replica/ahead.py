"""Decides how many requests to send ahead to a busy worker that does not batch.

The worker then never waits for its next request, and one write carries both an answer and the next
request's `Begun`.
"""

_AHEAD_S, _MOST = 0.1, 16  # the limits in seconds of work and in requests
# After this long, a request that waits behind a slow one is taken back for any worker.
TAKEN_BACK_AFTER_S = 2 * _AHEAD_S
_NEWEST_WEIGHT = 0.125


class SendAhead:
    def __init__(self) -> None:
        self._each_s: float | None = None  # the moving average of the seconds per request

    def answered(self, work_s: float | None) -> None:
        """`work_s` is None for a stream, whose length is unknown."""
        if work_s is None or self._each_s is None:
            self._each_s = work_s
        else:
            self._each_s += (work_s - self._each_s) * _NEWEST_WEIGHT

    def room(self, waiting: int) -> int:
        if self._each_s is None:
            return 0
        most = min(int(_AHEAD_S / max(self._each_s, 1e-6)), _MOST)
        # The worker is topped up only once half have begun, since each write wakes it.
        return most - waiting if waiting <= most // 2 else 0
