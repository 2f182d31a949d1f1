"""What Ray has parsed is looked up in the config file, which has it as typed."""

import os
import subprocess

import pytest
import yaml
from rehost.configs import ConfigError, IngressArgs, ModelArgs
from rehost.deployments.control import as_typed
from support.cluster import ENVIRONMENT, Bare, config, model


@pytest.fixture
def restored(tmp_path):
    """Gives the `args` of the last application, or those given, as a builder gets them."""

    def restored(*written, given=None, builder="rehost.deployments:model"):
        text = "applications:\n" + "".join(
            f"- import_path: {builder}\n  args: {each}\n" for each in written
        )
        (tmp_path / "serve.yaml").write_text(text)
        args = given or yaml.safe_load(text)["applications"][-1]["args"]
        return as_typed.in_file(tmp_path / "serve.yaml", args)

    return restored


def test_text_stays_as_typed(restored):
    env = "{COUNTRY: NO, STORE: 010, V: 1.10, AT: 1:30, DAY: 2024-1-2 3:04:05, ON: 1_0}"
    args = ModelArgs.parse(restored(f"{{source: m, env: {env}, command: [run, 1.10, yes]}}"))
    assert args.env == yaml.load(env, yaml.BaseLoader)
    assert args.command == ["run", "1.10", "yes"]


def test_names_in_the_ingress_stay_as_typed(restored):
    endpoints = "{01: {variants: {1.10: {model: 010, weight: 2}}}, b: {pipeline: [1.10]}}"
    args = IngressArgs.parse(
        restored(f"{{endpoints: {endpoints}, default_args: {{env: {{A: NO}}}}}}")
    )
    assert args.endpoints["01"].variants["1.10"].model_dump() == {"model": "010", "weight": 2}
    assert (args.endpoints["b"].pipeline, args.default_args) == (["1.10"], {"env": {"A": "NO"}})


def test_aliases_and_merges(restored):
    first = "&base {source: m, cpus: &n 2, env: &env {A: 010, B: 1}}"
    found = restored(first, "{<<: *base, source: n, env: {<<: *env, B: *n}}")
    assert found == {"source": "n", "cpus": 2, "env": {"A": "010", "B": "2"}}


@pytest.mark.parametrize(
    ("args", "key"),
    [("{source: m, env: {A: a}, env: {B: b}}", "env"), ("{source: m, env: {A: a, A: b}}", "A")],
)
def test_a_repeated_key_is_named(restored, args, key):
    with pytest.raises(ConfigError, match=f"line 3: the key `{key}` is repeated"):
        restored(args)


def test_a_repeat_that_loses_nothing_stands(restored):
    assert restored("{source: m, cpus: 2, cpus: 2}") == {"source": "m", "cpus": 2}


def test_what_the_file_does_not_settle_is_refused(restored):
    twins = restored("{source: m, env: {V: 1.10}}", "{source: m, env: {V: 1.1}}")
    later = restored("{source: m, env: {V: 1}}", given={"source": "m", "env": {"V": True}})
    for args in (twins, later):
        with pytest.raises(ConfigError, match="args.env.V: write it in quotes"):
            ModelArgs.parse(args)


def test_another_kind_of_application_is_left_alone(restored):
    assert restored("{model: 3}", builder="ours:app") == {"model": 3}


@pytest.mark.ray
def test_serve_deploy_of_another_file_asks_for_quotes(cluster, tmp_path):
    bare = model("bare", env={"COUNTRY": Bare("NO"), "STORE": Bare("010")})
    other = config(cluster.port, [*cluster.applications.values(), bare])
    (tmp_path / "other.yaml").write_text(yaml.safe_dump(other))
    command = ["serve", "deploy", "--address", cluster.dashboard, tmp_path / "other.yaml"]
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True)
    try:
        cluster.until("bare", "failed")
        error = cluster.model("bare")["lastError"]
        assert "COUNTRY: write it in quotes" in error
        assert "STORE: write it in quotes" in error
    finally:
        cluster.deploy()
