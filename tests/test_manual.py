"""Runs what the README and the docs tell a reader to run."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema
from rehost.cli.check.serve_config import FAST_PATH
from rehost.configs import IngressArgs, ModelArgs
from support import REPOSITORY, close_to, eventually
from support.cluster import ENVIRONMENT, Process
from support.installs import installed

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *REPOSITORY.glob("docs/**/*.md")]


def steps(page):
    """Each command of the page's console blocks, and the output shown for it."""
    blocks = re.findall(r"```console\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    return re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks), re.MULTILINE)


def run(command, shown, folder, env):
    result = subprocess.run(
        command, shell=True, cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    assert result.returncode == 0, result
    if shown.startswith(("[", "{")):
        assert json.loads(result.stdout) == close_to(json.loads(shown))
    else:
        for line in shown.splitlines():
            assert " ".join(line.removesuffix("...").split()) in " ".join(
                (result.stdout + result.stderr).split()
            )


def follow(commands, folder, env):
    """Runs the commands. The one that serves keeps running, as in a second terminal."""
    at = next(
        n for n, (command, _) in enumerate(commands) if re.match("(rehost|make) serve", command)
    )
    for step in commands[:at]:
        run(*step, folder, env)
    log = Path(os.environ["REHOST_CACHE"], "manual.log")
    with Process(["sh", "-c", f"exec {commands[at][0]}"], folder, log, env) as server:

        def all_ready():
            assert server.popen.poll() is None, server.log
            if commands[at][0].startswith("make serve"):
                return "2 of 2 models are ready" in server.log
            return all(
                line.removesuffix(" ...") in server.log for line in commands[at][1].splitlines()
            )

        eventually(all_ready, 240, lambda: server.log)
        for step in commands[at + 1 :]:
            run(*step, folder, env)
        assert server.stop(signal.SIGINT) == []


@pytest.mark.ray
def test_the_readme():
    follow(steps("README.md"), REPOSITORY, ENVIRONMENT)


@pytest.mark.ray
def test_migrating_with_a_wheel_outside_the_checkout(tmp_path):
    programs = installed(tmp_path, "wheel")
    (tmp_path / "work").mkdir()
    (tmp_path / "work/examples").symlink_to(REPOSITORY / "examples")
    env = {"PATH": f"{programs}:{os.environ['PATH']}"}
    follow(steps("docs/migrating.md"), tmp_path / "work", env)


@pytest.mark.ray
def test_the_tutorial(tmp_path):
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    follow(steps("docs/tutorial.md"), tmp_path, ENVIRONMENT)


@pytest.mark.ray
def test_the_contracts_examples_in_one_server(tmp_path):
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    before, sources, ready, after = [], [], "", []
    for page in sorted(REPOSITORY.glob("docs/contracts/*.md")):
        phase = before
        for command, shown in steps(page):
            if command.startswith("rehost serve"):
                sources, ready, phase = [*sources, *command.split()[2:]], ready + shown, after
            else:
                phase.append((command, shown))
    assert len(sources) >= 3
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    follow([*before, (f"rehost serve {' '.join(sources)}", ready), *after], tmp_path, env)


def test_every_key_and_link_is_in_order():
    manual = (REPOSITORY / "docs/configuration.md").read_text()
    assert [
        key
        for key in [*ModelArgs.model_fields, *IngressArgs.model_fields]
        if f"`{key}" not in manual
    ] == []
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_the_kuberay_example_holds_a_valid_config_and_the_shipped_flags():
    *_, service = yaml.safe_load_all((REPOSITORY / "deploy/rayservice.yaml").read_text())
    (head,) = service["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    flags = {each["name"]: each["value"] for each in head["env"] if "value" in each}
    # A cluster's load balancer needs Ray's longer default.
    assert flags | {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2"} == FAST_PATH
    config = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"]))
    ingress, *models = config.applications
    settings = IngressArgs.parse(ingress.args)
    assert (settings.replicas.min, str(settings.state)[:5]) == (2, "s3://")
    assert "REHOST_STATE_KEY" in [each["name"] for each in head["env"] if "valueFrom" in each]
    # With the type None, KubeRay ignores a new image.
    assert service["spec"]["upgradeStrategy"] == {"type": "NewCluster"}
    assert [ModelArgs.parse(each.args).gpus_per_replica for each in models] == [0, 0.25]
