"""Releases on a real Serve, while callers keep calling."""

import shutil

import pytest
from support import eventually
from support.cluster import PUPPET, model
from support.control import Control
from support.traffic import sustained

pytestmark = pytest.mark.ray


@pytest.fixture
def source(cluster):
    return str(shutil.copytree(PUPPET, cluster.folder / "allowed/puppet", dirs_exist_ok=True))


def test_no_request_fails_or_waits_through_any_release(cluster, source, tmp_path):
    control, gate, end = Control(cluster), tmp_path / "gate", tmp_path / "end"
    stream = cluster.open("POST", "/models/puppet/invoke", {"stream": "long", "gate": str(end)})
    try:
        first = control.deploy("churn", source=source, env={"VERSION": "1"})
        assert first["outcome"] == "released", first
        with sustained(cluster, "churn", 2) as statuses:
            control.start("churn", 50, env={"VERSION": "2", "LOAD_GATE": str(gate)})
            eventually(lambda: cluster.process.all_titled("ServeReplica:churn@canary"))
            assert control.versions("churn") == {"1"}  # A call to the canary would hang.
            gate.touch()
            assert control.settled("churn")["outcome"] == "canary"
            control.until_versions("churn", "1", "2")
            assert cluster.model("churn")["canary"]["percent"] == 50
            control.change("churn", "promote", percent=100)
            assert control.versions("churn") == {"2"}
            assert control.change("churn", "promote")["outcome"] == "released"
            assert control.versions("churn") == {"2"}

            control.change("churn", "rollback")
            control.until_versions("churn", "1")
            assert control.outcomes("churn") == ["released", "rolled back", "released"]
        assert set(statuses) == {200}
    finally:
        gate.touch()
        end.touch()
        control.remove("churn")
    assert stream.getresponse().read().replace(b".", b"") == b"firstsecond"
    eventually(lambda: not cluster.process.all_titled("ServeReplica:churn"))


def test_a_later_deploy_stands_until_the_files_entry_changes(cluster, source):
    control, entry = Control(cluster), model("listed", source, env={"VERSION": "file"})
    with cluster.serving(entry), sustained(cluster, "listed", 2) as statuses:
        assert control.deploy("listed", env={"VERSION": "later"})["outcome"] == "released"
        assert cluster.model("listed")["overridesFile"]
        before = set(cluster.process.all_titled("ServeReplica:listed:"))
        cluster.deploy(entry)  # Serve builds the file's entry again, and control undoes that.
        seen = set()

        def is_back():
            seen.update(control.versions("listed", 2))
            now = set(cluster.process.all_titled("ServeReplica:listed:"))
            return not now & before and "update" not in cluster.model("listed")

        eventually(is_back, 180)
        assert seen == {"later"}
        cluster.deploy(model("listed", source, env={"VERSION": "edited"}))
        control.until_versions("listed", "edited")
        assert control.settled("listed")["via"] == "file"
        assert not control.history("listed")["overridesFile"]
    assert set(statuses) == {200}
