import pytest
from rehost.cli.check import variables
from rehost.cli.output import Unable
from rehost.configs import ModelArgs
from rehost.handlers.planning.variables import hidden
from support.cluster import config, model


def served(folder, **tokens):
    models = [model(name, env=hidden({"TOKEN": each})) for name, each in tokens.items()]
    made = variables.kept_aside(config(8000, models), folder)
    return {each["name"]: each["args"] for each in made["applications"]}


def test_an_entry_changes_only_with_its_own_values_and_earlier_ones_stay_readable(tmp_path):
    folder = tmp_path / ".rehost/variables"
    first = served(folder, a="secret-one", b="secret-two")
    (folder / "0-damaged.json").write_bytes(b"\xff{")
    assert served(folder, a="secret-one", b="secret-two") == first
    later = served(folder, a="secret-one", b="secret-three")
    assert (later["a"] == first["a"], later["b"] == first["b"]) == (True, False)
    read = [ModelArgs.parse(each["b"]).variables()["TOKEN"] for each in (first, later)]
    assert read == ["secret-two", "secret-three"]


def test_neither_the_config_nor_the_files_name_tells_of_a_value(tmp_path):
    one, other = (served(tmp_path / name, a="secret-one") for name in "xy")
    (file,), (twin,) = ((tmp_path / name).glob("*.json") for name in "xy")
    assert "secret-one" not in str([one, other]) and file.name != twin.name
    assert [each.stat().st_mode & 0o777 for each in (file, file.parent)] == [0o600, 0o700]


def test_a_folder_is_needed_only_for_values(tmp_path):
    (blocked := tmp_path / "a-file").touch()
    plain = config(8000, [model("a", env={"PLAIN": "1"})])
    assert variables.kept_aside(plain, blocked / "variables") == plain
    with pytest.raises(Unable, match="a folder that you can write"):
        served(blocked / "variables", a="secret-one")
