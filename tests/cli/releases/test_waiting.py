"""A command succeeds only if its own change did, whatever other people do meanwhile."""

import pytest
from rehost.cli.releases.waiting import result


@pytest.mark.parametrize(
    ("action", "outcome", "ok"),
    [
        ("update", "loading", None),
        ("update", "released", True),
        ("update", "canary", True),
        ("update", "failed", False),
        ("update", "cancelled", False),
        ("update", "rolled back", False),
        ("promote", "promoting", None),
        ("promote", "canary", False),
        ("promote", "released", True),
        ("rollback", "cancelled", False),
    ],
)
def test_the_outcome_of_its_revision_decides(action, outcome, ok):
    revision = dict.fromkeys(["error", "version", "percent", "restores"])
    record = {"serving": 1, "revisions": [revision | {"number": 2, "outcome": outcome}]}
    ended = result({"action": action, "revision": 2}, record)
    assert (ended and ended["ok"]) is ok


def test_a_removal_ends_when_nothing_serves_and_a_removed_name_fails_a_deploy():
    removal = {"action": "remove", "revision": None}
    assert result(removal, {"serving": None, "removing": True}) is None
    assert result(removal, None)["ok"]
    assert not result(removal, {"serving": 1, "removing": False})["ok"]
    assert not result({"action": "update", "revision": 2}, None)["ok"]
