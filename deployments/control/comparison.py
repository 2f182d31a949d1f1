"""Decides whether a canary fails clearly more often than the revision that serves.

The lower end of the canary's Wilson interval has to lie above the upper end of the other's. Both
sides forget together, as later requests come, so a long good run does not hide a fault.
"""

import math
from dataclasses import dataclass, field

# These are strict, since the test is repeated every second for as long as a canary lives.
_Z, _MARGIN, _MIN_FAILURES = 4, 0.02, 10
# A request's weight halves each time the side with the smaller share has had this many more.
_HALF_LIFE = 200
# A canary that has answered this many requests well is known to accept its callers' inputs.
_ACCEPTS_AFTER = 50


@dataclass
class Answers:
    good: int = 0
    refused: int = 0  # with a status of 400 to 499
    failed: int = 0

    @property
    def total(self) -> int:
        return self.good + self.refused + self.failed

    def add(self, status: int) -> None:
        if status < 400:
            self.good += 1
        elif status < 500:
            self.refused += 1
        else:
            self.failed += 1


@dataclass
class Tally:
    """What one ingress has seen of one trial, of the requests that it drew at one share."""

    trial: str
    percent: float
    old: Answers = field(default_factory=Answers)
    new: Answers = field(default_factory=Answers)


class _Rate:
    """The share of failures among weighted requests."""

    def __init__(self) -> None:
        self._weight = self._squares = self._failures = 0.0

    def add(self, total: int, failures: int, weight: float, age: float) -> None:
        """What came earlier first grows older by `age` requests."""
        kept = 0.5 ** (age / _HALF_LIFE)
        self._weight = kept * self._weight + weight * total
        self._squares = kept**2 * self._squares + weight**2 * total
        self._failures = kept * self._failures + weight * failures

    @property
    def count(self) -> float:
        """How many requests of equal weight would tell as much: Kish's effective sample size."""
        return self._weight**2 / self._squares if self._squares else 0

    @property
    def value(self) -> float:
        return min(self._failures / self._weight, 1) if self._weight else 0

    def is_clearly_above(self, other: "_Rate") -> bool:
        is_enough = round(self.value * self.count) >= _MIN_FAILURES
        return is_enough and self._bound(-_Z) > other._bound(_Z) + _MARGIN

    def _bound(self, z: float) -> float:
        count, failures = self.count, self.value * self.count
        spread = z * math.sqrt(failures * (1 - self.value) + z**2 / 4)
        return (failures + z**2 / 2 + spread) / (count + z**2)

    def __str__(self) -> str:
        return f"{self.value:.0%} of about {self.count:,.0f} recent requests"


class Comparison:
    def __init__(self, earlier: "Comparison | None" = None) -> None:
        """`earlier` is that of the canary that this one replaces."""
        self._old, self._new = _Rate(), _Rate()
        # A canary that has every request is compared with what the old revision did before.
        self._baseline: _Rate = earlier._baseline if earlier else _Rate()
        self._alone, self._good = _Rate(), 0
        self.verdict: str | None = None  # both rates, once the canary's is clearly the higher

    def add(self, tally: Tally) -> None:
        old, new, share = tally.old, tally.new, tally.percent / 100
        self._baseline.add(old.total, old.total - old.good, 1, old.total)
        if share < 1:
            # With each side weighted by the other's share, both hold the same mix of the steps.
            # Otherwise bad inputs that come during a late step would count against the canary.
            age = (old.total + new.total) * min(share, 1 - share)
            self._old.add(old.total, old.total - old.good, share, age)
            self._new.add(new.total, new.total - new.good, 1 - share, age)
            self._judge(self._new, self._old)
        else:
            # Nothing shows now whether the old revision would refuse these inputs too.
            refused = new.refused if self._good < _ACCEPTS_AFTER else 0
            self._alone.add(new.total, new.failed + refused, 1, new.total)
            self._judge(self._alone, self._baseline)
        self._good += new.good

    def _judge(self, new: _Rate, old: _Rate) -> None:
        if not self.verdict and new.is_clearly_above(old):
            self.verdict = f"{new}, against {old}"
