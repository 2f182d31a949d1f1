"""Decides whether a canary fails significantly more often than the serving revision.

The lower bound of the canary's Wilson interval must lie above the upper bound of the serving
revision's. Old requests lose weight at the same rate on both sides, so a long good run does not
hide a new fault.
"""

import math
from dataclasses import dataclass, field

# These thresholds are strict, since the test is repeated every second while a canary runs.
_Z, _MARGIN, _MIN_FAILURES = 4, 0.02, 10
# A request's weight halves each time the side with the smaller share has had this many more.
_HALF_LIFE = 200
# After this many successes, the canary is assumed to accept its callers' inputs.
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
    """One ingress's counts of responses for one canary trial, at one traffic percentage."""

    trial: str
    percent: float
    old: Answers = field(default_factory=Answers)
    new: Answers = field(default_factory=Answers)


class _Rate:
    """The share of failures among weighted requests."""

    def __init__(self) -> None:
        self._weight = self._squares = self._failures = 0.0

    def add(self, total: int, failures: int, weight: float, age: float) -> None:
        """Decay the earlier counts by `age` requests, and then add the new ones."""
        kept = 0.5 ** (age / _HALF_LIFE)
        self._weight = kept * self._weight + weight * total
        self._squares = kept**2 * self._squares + weight**2 * total
        self._failures = kept * self._failures + weight * failures

    @property
    def count(self) -> float:
        """Kish's effective sample size: the equivalent number of equally weighted requests."""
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
        """`earlier` is the comparison of the canary that this canary replaces, if there was one."""
        self._old, self._new = _Rate(), _Rate()
        # A canary that takes all traffic is compared with the old revision's earlier failure rate.
        self._baseline: _Rate = earlier._baseline if earlier else _Rate()
        self._alone, self._good = _Rate(), 0
        # Describes both rates, once the canary's is significantly higher.
        self.verdict: str | None = None

    def add(self, tally: Tally) -> None:
        old, new, share = tally.old, tally.new, tally.percent / 100
        self._baseline.add(old.total, old.total - old.good, 1, old.total)
        if share < 1:
            # Weight each side by the other's share, so that both have the same mix of the canary's
            # steps. Otherwise bad inputs that come during a late step would count against the
            # canary.
            age = (old.total + new.total) * min(share, 1 - share)
            self._old.add(old.total, old.total - old.good, share, age)
            self._new.add(new.total, new.total - new.good, 1 - share, age)
            self._judge(self._new, self._old)
        else:
            # The old revision gets no traffic, so it is unknown whether it would also answer 4xx.
            refused = new.refused if self._good < _ACCEPTS_AFTER else 0
            self._alone.add(new.total, new.failed + refused, 1, new.total)
            self._judge(self._alone, self._baseline)
        self._good += new.good

    def _judge(self, new: _Rate, old: _Rate) -> None:
        if not self.verdict and new.is_clearly_above(old):
            self.verdict = f"{new}, against {old}"
