"""The release commands, against a real server."""

import json
import re
import signal
import subprocess
from collections import Counter

import psutil
import pytest
import yaml
from support import eventually, write
from support.cluster import ingress, model
from support.cortex import predictor, project

pytestmark = pytest.mark.ray

SECRET = "typed-value-51c2"
SCRIPT = """
    import os, time
    def model_fn(folder):
        while "{0}" == "stuck":
            time.sleep(1)
        assert "{0}" != "broken", "no weights for " + os.environ["TOKEN"]
    def transform_fn(model, body, content_type, accept):
        assert "{0}" != "failing"
        return "{0} " + os.environ.get("TOKEN", "")[::-1]
"""


@pytest.fixture
def source(cluster):
    def source(word):
        files = {"code/inference.py": SCRIPT.format(word)}
        return str(write(cluster.folder / "allowed" / f"released-{word}", files))

    return source


@pytest.fixture
def run(cluster):
    def run(*words, status=0):
        result = cluster.rehost(*words)
        assert (result.returncode, SECRET in result.stdout + result.stderr) == (status, False), (
            result
        )
        return result.stderr if status == 2 else result.stdout

    return run


def test_a_model_from_its_first_deploy_to_its_removal(cluster, source, run):
    def answers():
        return Counter(cluster.invoke("life", {}).text for _ in range(40))

    one, two = (f"{word} {SECRET[::-1]}" for word in ("one", "two"))
    assert "serves revision 1" in run("deploy", "life", source("one"), "--env", f"TOKEN={SECRET}")
    assert answers() == {one: 40}

    failed = run("deploy", "life", source("broken"), "--canary", "50", status=1)
    assert "no weights for ***" in failed and "Revision 1 serves on." in failed
    eventually(lambda: re.search(r"\(canary\) .*no weights for \*\*\*", run("logs", "life")))

    assert "sends 50% of" in run(
        "deploy", "life", source("two"), "--canary", "50", "--no-auto-rollback"
    )
    eventually(lambda: answers().keys() == {one, two})
    run("promote", "life", "--percent", "25")
    rows = [
        line.split()
        for line in cluster.rehost("status").stdout.splitlines()
        if line.startswith("life ")
    ]
    assert [(row[1], *row[6:8]) for row in rows] == [("ready", "1", "75%"), ("canary", "3", "25%")]
    assert "rehost promote life" in run("reload", "life", status=2)

    assert "serves revision 3" in run("promote", "life")
    eventually(lambda: answers() == {two: 40})
    assert "which restores revision 1" in run("rollback", "life")
    eventually(lambda: answers() == {one: 40})

    command = cluster.command("deploy", "life", source("stuck"))
    with subprocess.Popen(**command, stderr=subprocess.PIPE, text=True) as waiting:
        assert "loading revision 5" in waiting.stderr.readline()
        psutil.Process(waiting.pid).children()[0].send_signal(signal.SIGINT)  # below `timeout`
        assert "goes on" in waiting.stderr.read()
    assert "revision 5 was cancelled. Revision 4 serves on." in run("rollback", "life")

    revisions = json.loads(run("history", "life", "--json"))["revisions"]
    outcomes = ["released", "failed", "rolled back", "released", "cancelled"]
    assert [each["outcome"] for each in revisions] == outcomes
    assert [each["autoRollback"] for each in revisions[1:3]] == [True, False]
    assert "Revision 2: " in run("history", "life")
    assert json.loads(run("remove", "life", "--json"))["changes"][0]["ok"]
    assert cluster.invoke("life", {}).status == 404
    assert SECRET not in cluster.process.log


def test_a_canary_that_fails_is_taken_back_by_itself(cluster, source, run):
    def canary():
        return cluster.get("/control/names/trial").json["revisions"][-1]

    def statuses():
        return {cluster.invoke("trial", {}).status for _ in range(20)}

    run("deploy", "trial", source("one"))
    run("deploy", "trial", source("failing"), "--canary", "50")
    eventually(lambda: statuses() and canary()["outcome"] == "rolled back", 60, canary)
    eventually(lambda: statuses() == {200})
    reason = "It failed clearly more often than revision 1: 100% of about"
    assert f"Revision 2: {reason}" in run("history", "trial")
    assert f"Revision 2 was rolled back. {reason}" in cluster.rehost("status").stdout
    run("remove", "trial")


def test_a_file_and_a_cortex_api_leave_other_names_alone(cluster, source, run, tmp_path):
    code = """
        class PythonPredictor:
            def __init__(self, config): pass
            def predict(self, payload): return "from cortex"
    """
    apis = [predictor("first"), predictor("second") | {"networking": {"endpoint": "/kept/url"}}]
    folder = project(cluster.folder / "allowed" / "released-project", apis, {"p.py": code})
    run("deploy", "second", str(folder), "--cortex-release", "0.31")
    eventually(lambda: cluster.post("/kept/url", {}).text == "from cortex")

    applications = [ingress(endpoints={"front": {"model": "team"}}), model("team", source("one"))]
    (file := tmp_path / "team.yaml").write_text(yaml.safe_dump({"applications": applications}))
    planned = json.loads(run("deploy", str(file), "--dry-run", "--prune", "--json"))["changes"]
    actions = {each["name"]: each["action"] for each in planned}
    assert actions.items() >= {"team": "create", "front": "create", "second": "remove"}.items()
    assert cluster.invoke("team", {}).status == 404

    run("deploy", str(file))
    assert cluster.invoke("front", {}).text == "one "
    assert run("deploy", str(file)).count("is unchanged") == 2
    assert cluster.post("/kept/url", {}).text == "from cortex"
    assert "front leads to" in run("remove", "team", status=2)
    for name in ("front", "team", "second"):
        run("remove", name)
