"""The test by which a canary is taken back, on simulated traffic."""

import numpy as np
import pytest
from rehost.deployments.control.comparison import Answers, Comparison, Tally


class Trial:
    def __init__(self, seed):
        self.chance, self.comparison = np.random.default_rng(seed), Comparison()
        self.canary_requests = 0

    def run(self, seconds, rate, percent, old, new, kind="failed"):
        """Reports once a second, with these shares of failures. Returns the verdict."""
        totals = self.chance.poisson(rate, seconds)
        of_new = self.chance.binomial(totals, percent / 100)
        sides = [(totals - of_new, old), (of_new, new)]
        columns = [
            zip(n.tolist(), self.chance.binomial(n, p).tolist(), strict=True) for n, p in sides
        ]
        for pair in zip(*columns, strict=True):
            answers = [Answers(total - bad, **{kind: bad}) for total, bad in pair]
            self.comparison.add(Tally("", percent, *answers))
            self.canary_requests += answers[1].total
            if self.comparison.verdict:
                break
        return self.comparison.verdict


@pytest.mark.parametrize(("percent", "most"), [(1, 15), (10, 20), (50, 35), (75, 60), (100, 15)])
def test_a_canary_that_always_fails_is_caught_within_tens_of_requests(percent, most):
    for trial in map(Trial, range(20)):
        trial.run(60, 2, 0, 0, 0)
        assert trial.run(3000, 2, percent, 0, 1).startswith("100% of about")
        assert trial.canary_requests <= most


@pytest.mark.parametrize("rate", [2, 50, 2000])
@pytest.mark.parametrize("failing", [0.002, 0.05, 0.5, 0.97])
def test_equal_rates_are_left_alone(rate, failing):
    for trial in map(Trial, range(3)):
        for percent in (0, 1, 10, 50, 90, 100):
            assert not trial.run(600, rate, percent, failing, failing)


@pytest.mark.parametrize("rate", [2, 50, 2000])
@pytest.mark.parametrize("floods", ["0100", "0010", "0011", "1100", "0101"])
def test_bad_inputs_that_begin_or_end_midway_are_left_alone(rate, floods):
    for trial in map(Trial, range(5)):
        for percent, flood in zip((0, 10, 90, 90), floods, strict=True):
            failing = 0.9 * int(flood)
            assert not trial.run(100, rate * (1 + 9 * int(flood)), percent, failing, failing)


def test_with_every_request_a_canary_is_blamed_for_refusals_only_if_it_never_did_well():
    proven, unproven = Trial(0), Trial(1)
    for trial in (proven, unproven):
        trial.run(10, 20, 0, 0, 0)
    assert unproven.run(10, 20, 100, 0, 1, "refused")
    proven.run(10, 20, 100, 0, 0)
    assert not proven.run(100, 200, 100, 0, 1, "refused")
    assert proven.run(10, 20, 100, 0, 1)


@pytest.mark.parametrize("percent", [10, 50, 100])
def test_a_canary_that_breaks_after_an_hour_is_caught_soon(percent):
    trial = Trial(0)
    trial.run(60, 20, 0, 0.01, 0.01)
    assert not trial.run(3600, 20, percent, 0.01, 0.01)
    trial.canary_requests = 0
    assert trial.run(600, 20, percent, 0.01, 1)
    assert trial.canary_requests < 80


def test_a_canary_that_fails_one_request_in_five_is_caught():
    assert all(Trial(seed).run(120, 50, 10, 0.01, 0.2) for seed in range(10))
