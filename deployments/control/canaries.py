"""Moves each canary through its steps, and rolls back one that fails or cannot be started."""

import logging
from collections.abc import Callable, Iterable

from .comparison import Comparison, Tally
from .endpoints import Blocker
from .records import Key, Record, Records, Revision, Step

log = logging.getLogger("rehost")


def trial_of(record: Record) -> str | None:
    """Return the tag under which the ingresses count a name's responses, or None for no counting.

    Counting begins while the canary loads, so that a canary that takes all traffic has a baseline.
    """
    serving, canary = record.serving, record.canary or record.wanted_canary
    return f"{serving.id}/{canary.id}" if serving and canary and canary.rolls_back else None


class Canaries:
    def __init__(self, clock: Callable[[], float], wall_clock: Callable[[], float]) -> None:
        self._clock, self._wall_clock = clock, wall_clock
        self._comparisons: dict[Key, tuple[str, Comparison]] = {}  # each with its trial's tag
        # These two hold the revision ids of canaries that have steps, as of the last call to
        # `step`.
        self._serving: set[str] = set()
        self._unable_since: dict[str, float] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._unable_since)

    def due_in_s(self, records: Records) -> float:
        """The time until the next step of a schedule begins or ends."""
        now, due = self._wall_clock(), [float("inf")]
        for canary in filter(None, map(_scheduled, records.values())):
            if canary.step_began_at is not None:
                due.append(canary.step_began_at + canary.steps[0].wait_s - now)
            elif canary.id not in self._unable_since:
                due.append(0)
        return max(min(due), 0)

    def count(self, records: Records, tallies: Iterable[Tally]) -> bool:
        """Add an ingress's counts. Return whether a canary should now be rolled back."""
        self._follow_trials(records)
        by_tag = dict(self._comparisons.values())
        for tally in tallies:
            if comparison := by_tag.get(tally.trial):
                comparison.add(tally)
        return any(each.verdict for each in by_tag.values())

    def step(
        self,
        records: Records,
        blocker: Callable[[Record, Revision], Blocker | None],
        patience_s: Callable[[Record, Revision], float],
    ) -> None:
        """Advance, pause or roll back each canary.

        `blocker` says why a canary cannot serve. After `patience_s` in that state, it is rolled
        back.
        """
        self._follow_trials(records)
        for key, (_, comparison) in self._comparisons.items():
            record = records[key]
            if comparison.verdict and (canary := record.canary):
                than = f"than revision {record.serving_number}: {comparison.verdict}"
                _roll_back(record, canary, f"It failed clearly more often {than}.")
        now, serving, unable_since = self._clock(), set(), {}
        for record in records.values():
            if not (canary := _scheduled(record)):
                if record.canary:
                    self._pause(record.canary)
            elif not (found := blocker(record, canary)):
                serving.add(canary.id)
                self._advance(record, canary)
            else:
                self._pause(canary)
                since = unable_since[canary.id] = self._unable_since.get(canary.id, now)
                if not found[1]:
                    _roll_back(record, canary, f"It could no longer be started. {found[0]}")
                elif now - since > patience_s(record, canary):
                    cause = "It could not serve for longer than load_timeout_s."
                    _roll_back(record, canary, f"{cause} {found[0]}")
        self._serving, self._unable_since = serving, unable_since

    def _follow_trials(self, records: Records) -> None:
        known, self._comparisons = self._comparisons, {}
        for key, record in records.items():
            if tag := trial_of(record):
                earlier_tag, earlier = known.get(key, (None, None))
                is_same = earlier and tag == earlier_tag
                self._comparisons[key] = known[key] if is_same else (tag, Comparison(earlier))

    def _advance(self, record: Record, canary: Revision) -> None:
        now = self._wall_clock()
        if canary.step_began_at is None:
            canary.step_began_at = now
        if now - canary.step_began_at < canary.steps[0].wait_s:
            return
        if later := canary.steps[1:]:
            canary.steps, canary.percent, canary.step_began_at = later, later[0].percent, now
            log.info("%s: revision %d has %g%%.", record.name, canary.number, canary.percent)
        else:
            # Keep the last step, which marks the promotion as automatic: see `Record.fail`.
            canary.steps = [Step(percent=canary.steps[0].percent, wait_s=0)]
            canary.outcome, canary.error, canary.step_began_at = "promoting", None, None
            log.info("%s: revision %d is being promoted.", record.name, canary.number)

    def _pause(self, canary: Revision) -> None:
        """Stop the current step's clock, and deduct the time already served.

        After a restart of control that time is unknown, so the step starts again.
        """
        if canary.step_began_at is not None and canary.id in self._serving:
            step, served_s = canary.steps[0], max(self._wall_clock() - canary.step_began_at, 0)
            rest = Step(percent=step.percent, wait_s=max(step.wait_s - served_s, 0))
            canary.steps = [rest, *canary.steps[1:]]
        canary.step_began_at = None


def _scheduled(record: Record) -> Revision | None:
    """Return the canary if it has steps, unless another revision of its name is loading."""
    canary = record.canary
    return canary if canary and canary.steps and not record.changing else None


def _roll_back(record: Record, canary: Revision, error: str) -> None:
    log.error("%s: revision %d was rolled back. %s", record.name, canary.number, error)
    canary.end("rolled back")
    canary.error, canary.error_status = error, 500
