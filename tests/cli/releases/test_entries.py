"""What `rehost deploy` sends, and what it refuses before it calls the server."""

import json
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner
from rehost.cli.check import arguments
from rehost.cli.main import main
from rehost.cli.releases import entries
from support import free_port, write
from support.cluster import ingress, model
from support.cortex import predictor, project

PREDICTOR = """
    class PythonPredictor:
        def __init__(self, config): pass
        def predict(self, payload): return payload
"""


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_DASHBOARD_ADDRESS", raising=False)
    monkeypatch.setattr("setproctitle.setproctitle", lambda title: None)  # It is pytest's title.


def test_only_the_given_options_are_sent(tmp_path):
    options = arguments.settings(["A=first-value", "B"], script="code", image=None, api=None)
    args = {
        "source": str(tmp_path / "m.tar.gz"),
        "script": str(tmp_path / "code"),
        "env": {"A": {"hidden": "first-value"}, "B": {"from_env": "B"}},
    }
    assert entries.of_source("m", "m.tar.gz", options) == {
        "models": {"m": {"args": args}},
        "endpoints": {},
    }


def test_a_file_is_read_as_typed_and_from_the_current_folder(tmp_path, capsys):
    text = """
        http_options: {port: 9}
        applications:
          - import_path: rehost.deployments:ingress
            args:
              allow_sources: [/]
              endpoints: {e: {model: m, async: {output: out}}}
          - name: m
            route_prefix: /m
            import_path: rehost.deployments.model
            deployments: [{name: model, num_replicas: 2}]
            args:
              source: models/m
              env: {V: 1.10, NO: 010, S: {from_file: s.json, key: k}}
    """
    write(tmp_path, {"team/serve.yaml": text, "s.json": json.dumps({"k": "filed-value"})})
    found = entries.of_file("team/serve.yaml", {})
    env = {"V": "1.10", "NO": "010", "S": {"hidden": "filed-value"}}
    assert found["models"] == {
        "m": {
            "args": {"source": str(tmp_path / "models/m"), "env": env},
            "route_prefix": "/m",
            "deployments": [{"name": "model", "num_replicas": 2}],
        }
    }
    assert found["endpoints"]["e"]["async"]["output"] == str(tmp_path / "out")
    assert "sets them: http_options, the ingress's allow_sources." in capsys.readouterr().err


def test_cortex_apis_are_deployed_as_check_writes_them(tmp_path):
    split = {"name": "split", "kind": "TrafficSplitter", "apis": [{"name": "now", "weight": 100}]}
    now = predictor("now") | {"networking": {"endpoint": "/old/url"}}
    project(tmp_path / "p", [now, predictor("later", "AsyncAPI"), split], {"p.py": PREDICTOR})
    options = ["--cortex-release", "0.31"]
    assert CliRunner().invoke(main, ["check", "p", "--write", "s.yaml", *options]).exit_code == 0
    written = entries.of_file("s.yaml", {})
    deployed = {"models": {}, "endpoints": {}}
    for name in ("now", "later", "split"):
        for kind, found in entries.of_source(name, "p", {"cortex": {"release": "0.31"}}).items():
            deployed[kind] |= found
    del written["endpoints"]["later"]["async"]["failure"]  # It defaults to `output`.
    assert deployed == written
    picked = entries.of_source("other", "p/cortex.yaml", {"api": "now"})["models"]["other"]
    assert (picked["args"]["api"], picked["route_prefix"]) == ("now", "/old/url")


@pytest.mark.parametrize(
    ("applications", "words", "message"),
    [
        ([], "deploy f.yaml --prune", "no model and no endpoint"),
        ([ingress(endpoints={"e": {"model": "m"}})], "deploy f.yaml --prune", "remove every one"),
        ([model("m"), {"name": "web", "import_path": "web:app"}], "deploy f.yaml", "web has"),
        ([model("m"), model("m")], "deploy f.yaml", "Two applications are named m"),
        ([model("m") | {"routeprefix": "/m"}], "deploy f.yaml", "Did you mean 'route_prefix'"),
        ([model("m", replica=2)], "deploy f.yaml", "application m: args: unknown key 'replica'"),
        ([model("m") | {"args": ["x"]}], "deploy f.yaml", "application m"),
        (["m"], "deploy f.yaml", "must be a list"),
        ([model("m", env={"S": {"from_file": "s", "key": "k"}})], "deploy f.yaml", "this machine"),
        ([model("m")], "deploy f.yaml --canary 5", "--canary is for one model"),
        ([model("m")], "deploy f.yaml --no-auto-rollback", "Give --canary too"),
        ([model("m")], "deploy f.yaml --image x", "set `image` in each model's"),
        ([model("m")], "deploy m f.yaml", "Run `rehost deploy f.yaml`"),
        ([], "deploy model.tar.gz", "rehost deploy NAME SOURCE"),
        ([], "deploy p/cortex.yaml", "rehost deploy NAME SOURCE"),
        ([], "deploy c p", "--api. Choose from: a, b."),
        ([], "deploy m source --prune", "--prune is for a Serve config"),
        ([], "deploy m source --env TOKEN typed-apart", "one SOURCE"),
        ([], "deploy m source --env TOKEN=typed-apart", "Is the server running?"),
        ([], "history a/b", "not a name"),
        ([], "reload m --address http://127.0.0.1:8265", "Give the ingress as --url"),
        ([], "logs m --address http://127.0.0.1:8265", "Give the ingress as --url"),
    ],
)
def test_what_cannot_be_done_is_explained(tmp_path, applications, words, message):
    write(tmp_path, {"f.yaml": yaml.safe_dump({"applications": applications})})
    project(tmp_path / "p", [predictor("a"), predictor("b")], {"p.py": PREDICTOR})
    url = f"http://127.0.0.1:{free_port()}"
    result = CliRunner().invoke(main, [*words.split(), "--url", url])
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert "typed-apart" not in result.output


def test_another_machines_dashboard_does_not_come_to_mean_this_machine():
    variables = {"RAY_DASHBOARD_ADDRESS": "http://head.invalid:8265"}
    result = CliRunner().invoke(main, ["reload", "m"], env=variables)
    assert (result.exit_code, "Give the ingress as --url" in result.stderr) == (2, True)


def test_the_commands_import_no_ray():
    modules = ["status", "logs", "releases.history", "releases.deploy", "check.findings"]
    code = f"import sys, {', '.join(f'rehost.cli.{each}' for each in modules)}"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'ray' not in sys.modules"], check=True)
