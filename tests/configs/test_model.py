from pathlib import Path

import pytest
import yaml
from rehost.configs import ConfigError, IngressArgs, ModelArgs


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"replica": 2}, "unknown key 'replica'. Did you mean 'replicas'?"),
        (
            {"batch": {"max_sise": 2}},
            "args.batch: unknown key 'max_sise'. Did you mean 'max_size'?",
        ),
        ({"replicas": {"min": 3, "max": 2}}, "args.replicas: min (3) is above max (2)"),
        ({"replicas": {"min": 1}}, "args.replicas.max is required"),
        ({"replicas": 0}, "args.replicas: Input should be greater than 0, not 0"),
        ({"timeout_s": "soon"}, "args.timeout_s"),
        ({"workers": 0}, "args.workers: use a whole number from 1 to 9999, or auto, not 0"),
        ({"workers": "Auto"}, "or auto, not 'Auto'"),
        ({"workers": True}, "or auto, not True"),
        ({"python": 3.10}, 'in quotes: "3.10"'),
        ({"python": "3.7"}, 'from "3.8" on'),
        ({"python": "python3"}, "the path of an interpreter, not 'python3'"),
        ({"gpus": 1.5}, "whole number"),
        ({"requirements": "none"}, "'auto' or 'skip'"),
        ({"batch": {"max_size": 9}, "max_queue": 8}, "raise max_queue"),
        ({"multi_model": True, "batch": {"max_wait_ms": 5}}, "remove batch.max_wait_ms"),
        ({"precision": "int8"}, "'float16' or 'checkpoint'"),
        *(
            ({"env": {"V": value}}, "args.env.V: write it in quotes")
            for value in yaml.safe_load("[NO, 010, 1.10, 1, 1:30, 2024-01-01, null]")
        ),
        ({"env": {"USE_GPU": True}}, "args.env.USE_GPU: write it in quotes"),
        ({"env": {"false": "x"}}, "a variable's name as false. Write it in quotes"),
        ({"command": ["./serve", 1.10]}, "args.command.1: write it in quotes"),
        ({"api": 2024}, "args.api: write it in quotes"),
        ({"env": {"A=B": "c"}}, "cannot be set"),
    ],
)
def test_a_bad_setting_is_named(args, message):
    with pytest.raises(ConfigError) as caught:
        ModelArgs.parse({"source": "x", **args})
    assert message in str(caught.value)


def test_the_ingress_checks_its_keys_too():
    with pytest.raises(ConfigError, match="Did you mean 'allow_sources'"):
        IngressArgs.parse({"allowed_sources": []})


@pytest.mark.parametrize(
    "args",
    [
        {"endpoints": {"a": {"model": 1.10}}},
        {"endpoints": {"a": {"variants": {8: {"model": "m"}}}}},
        {"default_args": {"env": {"COUNTRY": False}}},
    ],
)
def test_the_ingress_asks_for_quotes_too(args):
    with pytest.raises(ConfigError, match="write it in quotes"):
        IngressArgs.parse(args)


def test_an_error_never_shows_a_value_of_env():
    with pytest.raises(ConfigError) as caught:
        ModelArgs.parse({"env": {"TOKEN": ["hunter2"], "OTHER": "swordfish"}})
    assert "hunter2" not in str(caught.value)
    assert "swordfish" not in str(caught.value)


def test_variables_are_text_and_secrets_come_from_the_node(monkeypatch):
    args = ModelArgs.parse(
        {"source": "x", "env": {"N": "1", "ON": "true", "T": {"from_env": "SECRET"}}}
    )
    with pytest.raises(ConfigError, match="SECRET, which is not set"):
        args.variables()
    monkeypatch.setenv("SECRET", "hunter2")
    assert args.variables() == {"N": "1", "ON": "true", "T": "hunter2"}
    assert "hunter2" not in repr(args)


def test_use_gpu_implies_one_gpu_unless_gpus_is_set():
    args = {"source": "x", "env": {"USE_GPU": 1}}
    assert ModelArgs.parse(args).gpus_per_replica == 1
    assert ModelArgs.parse(args | {"gpus": 0.25}).gpus_per_replica == 0.25


def test_relative_paths_start_at_the_given_folder():
    args = ModelArgs.parse({"source": "../m", "script": "s3://b/k"}).anchored(Path("/a/b"))
    assert (args.source, args.script) == ("/a/m", "s3://b/k")


def test_python_is_a_version_or_a_path():
    def python(value):
        return ModelArgs.parse({"source": "x", "python": value}).anchored(Path("/a")).python

    assert list(map(python, [3.9, "3.10", "3.8.18", "env/bin/python"])) == [
        "3.9",
        "3.10",
        "3.8.18",
        "/a/env/bin/python",
    ]
