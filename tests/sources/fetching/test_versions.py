"""A rollback plans an earlier version of a source."""

import shutil

import pytest
from rehost import sources
from rehost.configs import LoadError, ModelArgs
from rehost.handlers.planning import planner
from support import SENTIMENT, write

SCRIPT = "def model_fn(folder): return 1\ndef transform_fn(m, b, c, a): return {!r}"


def test_an_earlier_version_is_planned_from_the_cache_or_the_source(tmp_path, monkeypatch):
    def publish(text):
        write(tmp_path, {"m/weights": text, "code/entry.py": SCRIPT.format(text)})

    args = ModelArgs(source=str(tmp_path / "m"), script=str(tmp_path / "code/entry.py"))
    publish("old")
    version = planner.plan(args).plan.version
    publish("new")
    old = planner.plan(args, version)
    assert (old.plan.version, (old.archive.root / "weights").read_text()) == (version, "old")
    assert "old" in old.script.read_text()

    monkeypatch.setenv("REHOST_CACHE", str(tmp_path / "another node"))
    with pytest.raises(LoadError, match="has changed since the deploy.*Put that content back"):
        planner.plan(args, version)
    shutil.rmtree(tmp_path / "m")
    with pytest.raises(LoadError, match="no copy of version .* does not exist"):
        planner.plan(args, version)
    publish("old")
    assert planner.plan(args, version).plan.version == version


def test_a_store_in_a_models_folder_is_not_part_of_the_model(tmp_path):
    args = ModelArgs(source=str(write(tmp_path, {"inference.py": SCRIPT.format("")})))
    version = planner.plan(args).plan.version
    write(tmp_path, {".rehost/models/a.json": "{}"})
    again = planner.plan(args)
    assert again.plan.version == version and not (again.archive.root / ".rehost").exists()


def test_a_version_names_the_commit_of_a_hub_model_that_a_variable_names(tmp_path):
    args = ModelArgs(source=str(tmp_path), env={"HF_MODEL_ID": SENTIMENT.removeprefix("hf://")})
    made = planner.plan(args).plan
    files, _, commit = made.version.partition("@")
    assert commit == sources.fetch(SENTIMENT, {}, 0).name
    assert planner.fetch(made).plan == made
    earlier = planner.plan(args, f"{files}@{'0' * 40}")
    assert earlier.archive.env[sources.HUB_COMMIT_VARIABLE] == "0" * 40
    assert earlier.plan.version == f"{files}@{'0' * 40}"
