"""Tells a worker that hangs from one that is working through a backlog."""


class HangWatch:
    """A worker hangs when it has work, and makes no progress on it for `timeout_s`.

    Requests that run side by side on threads must each make progress. In a batch they take turns
    on one thread, so the progress of any counts for all.
    """

    def __init__(self, timeout_s: float, batched: bool) -> None:
        self._timeout_s, self._batched = timeout_s, batched
        self._submitted: set[int] = set()
        self._running: dict[int, float] = {}  # the time of each running request's last progress
        self._active_at = 0.0

    def submitted(self, call: int, now: float) -> None:
        if not self._submitted:
            self._active_at = now
        self._submitted.add(call)

    def progressed(self, call: int | None, now: float) -> None:
        self._active_at = now
        if call is not None:
            self._running[call] = now

    def finished(self, call: int, now: float) -> None:
        self._active_at = now
        self._submitted.discard(call)
        self._running.pop(call, None)

    def is_hung(self, now: float) -> bool:
        if not self._submitted:
            return False
        since = self._active_at
        if self._running and not self._batched:
            since = min(self._running.values())
        return now - since > self._timeout_s
