import hashlib
import subprocess
import sys
from pathlib import Path

import pytest
from rehost.sources import SourceError
from rehost.sources.environments import requirements
from support import OFFLINE_PIP, indexes, write
from support.installs import python_with
from support.wheels import wheel


def output(python, code):
    return subprocess.check_output([python, "-c", code], text=True).strip()


@pytest.fixture
def pip(tmp_path):
    return OFFLINE_PIP | {"PIP_FIND_LINKS": f"{tmp_path} {OFFLINE_PIP['PIP_FIND_LINKS']}"}


def test_files_are_read_as_people_save_them(tmp_path):
    text = (
        "# note\r\nnumpy>=1 \\\r\n --hash=sha256:00  # why\r\n\r\n-r more.txt\r\n./lib/own.whl\r\n"
    )
    files = {"r.txt": text.encode("utf-8-sig"), "more.txt": "\ufeffsix", "lib/own.whl": ""}
    found = [line.split() for line in requirements.read(write(tmp_path, files) / "r.txt")]
    assert found == [["numpy>=1", "--hash=sha256:00"], ["six"], [str(tmp_path / "lib/own.whl")]]
    with pytest.raises(SourceError, match="r.txt is saved as UTF-16"):
        list(requirements.read(write(tmp_path, {"r.txt": text.encode("utf-16")}) / "r.txt"))


def test_nothing_is_built_when_everything_is_installed():
    assert python_with(["numpy>=2", "torch", "x; python_version<'3'"], {}) == sys.executable


def test_an_environment_holds_only_what_differs_and_is_built_once(tmp_path, pip):
    wheel(tmp_path, "dial", "1.0", requires=["numpy"])
    python = python_with(["dial==1.0"], pip)
    assert output(python, "import dial, numpy; print(dial.VERSION)") == "1.0"
    (numpy,) = Path(python).parents[1].glob("lib/*/site-packages/numpy")
    assert numpy.is_symlink()
    assert python_with(["dial==1.0"], {"PIP_NO_INDEX": "1"}) == python


def test_what_cannot_work_with_a_changed_package_is_hidden(pip):
    python = python_with(["numpy==1.23.5"], pip)
    code = "import importlib.util as u; print([n for n in ('pandas', 'scipy', 'yaml') if u.find_spec(n)])"
    assert output(python, code) == "['yaml']"


def test_a_model_may_have_another_version_of_what_ray_needs(tmp_path, pip):
    wheel(tmp_path, "pushy", "1.0", requires=["click==0.1"])
    wheel(tmp_path, "click", "0.1")
    assert output(python_with(["pushy"], pip), "import click; print(click.VERSION)") == "0.1"


def test_conflicting_pins_are_named(tmp_path, pip):
    wheel(tmp_path, "left", "1.0", requires=["middle==1.0"])
    for version in ("1.0", "2.0"):
        wheel(tmp_path, "middle", version)
    with pytest.raises(SourceError, match="left.*middle==1.0.*middle==2.0"):
        python_with(["left", "middle==2.0"], pip)


@pytest.mark.parametrize(
    "text",
    [
        "--find-links wheels\n{name}==1.0 --hash=sha256:{hash}",
        "--require-hashes\n-f ./wheels\n{name}==1.0 \\\n  --hash=sha256:{hash}",
        "-f wheels\n-c limits.txt\n{name}",
        "--no-index\n--pre\n--prefer-binary\n-f /opt/ml/model/wheels\n{name}[extra]<2; os_name=='posix'",
        "wheels/{name}-1.0-py3-none-any.whl",
        "{name} @ file:///opt/ml/model/wheels/{name}-1.0-py3-none-any.whl",
    ],
)
def test_the_forms_that_pip_takes(tmp_path, text):
    name = f"form{hashlib.sha256(text.encode()).hexdigest()[:6]}"
    for version in ("1.0", "2.0"):
        wheel(tmp_path / "wheels", name, version)
    digest = hashlib.sha256(next(tmp_path.glob("wheels/*-1.0-*")).read_bytes()).hexdigest()
    write(tmp_path, {"r.txt": text.format(name=name, hash=digest), "limits.txt": f"{name}<2"})
    lines = requirements.read(tmp_path / "r.txt", {"/opt/ml/model": tmp_path})
    python = python_with(lines, {"PIP_NO_INDEX": "1"})
    assert output(python, f"import {name}; print({name}.VERSION)") == "1.0"


def test_a_wrong_hash_installs_nothing(tmp_path, pip):
    wheel(tmp_path, "forged", "1.0")
    with pytest.raises(SourceError, match="Hash mismatch"):
        python_with([f"forged==1.0 --hash=sha256:{'0' * 64}"], pip)


def test_pips_own_file_of_settings_applies_and_its_password_is_not_shown(tmp_path):
    wheel(tmp_path / "wheels", "configured", "1.0")
    files = {
        "links.conf": f"[global]\nno-index = true\nfind-links = {tmp_path / 'wheels'}",
        "index.conf": "[global]\nretries = 0\nindex-url = http://me:hunter2@127.0.0.1:9/simple",
    }
    write(tmp_path, files)
    env = {"PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": str(tmp_path / "links.conf")}
    assert output(python_with(["configured"], env), "import configured; print(1)") == "1"
    with pytest.raises(SourceError, match="127.0.0.1:9") as raised:
        python_with(["elsewhere"], env | {"PIP_CONFIG_FILE": str(tmp_path / "index.conf")})
    assert "hunter2" not in str(raised.value)


@pytest.fixture
def origin(spawn, tmp_path):
    """Serves a model that answers with the version of `inhouse` that it was given."""
    code = "import inhouse\ndef model_fn(d): pass\ndef transform_fn(m, b, c, a): return inhouse.VERSION"
    for index, version in (("public", "9.0"), ("private", "1.0"), ("private", "2.0")):
        wheel(tmp_path / index / "simple/inhouse", "inhouse", version)

    def origin(text, files=None, **env):
        source = write(
            tmp_path / "m", {"inference.py": code, "requirements.txt": text, **(files or {})}
        )
        return spawn(source, env={"PIP_CONFIG_FILE": "/dev/null", **env})("1").text

    return origin


def test_a_requirement_comes_from_the_index_that_pip_would_use(origin, tmp_path, monkeypatch):
    with (
        indexes.serving(tmp_path / "public") as public,
        indexes.serving(tmp_path / "private") as own,
    ):
        monkeypatch.setenv("PIP_INDEX_URL", public)
        assert origin("inhouse") == "9.0"
        assert origin("inhouse", PIP_INDEX_URL=own) == "2.0"
        assert origin(f"--index-url {own}\ninhouse") == "2.0"
        limits = {"limits.txt": "inhouse<2"}
        assert (
            origin(f"-i {own}\ninhouse", limits, PIP_CONSTRAINT="/opt/ml/model/limits.txt") == "1.0"
        )
        monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "m/limits.txt"))
        assert origin(f"-i {own}\ninhouse>=1") == "1.0"
        with pytest.raises(SourceError, match="PIP_UPGRADE is not supported"):
            origin("inhouse>=0", PIP_UPGRADE="1")


def test_codeartifact_is_the_index_where_the_endpoint_names_it(origin, tmp_path, monkeypatch):
    arn = "arn:aws:codeartifact:us-east-1:123456789012:repository/team/wheels"
    with indexes.serving(tmp_path / "private", token="hush") as own:
        monkeypatch.setenv("AWS_ENDPOINT_URL_CODEARTIFACT", own.removesuffix("/simple"))
        assert origin("inhouse", CA_REPOSITORY_ARN=arn) == "2.0"
        with pytest.raises(SourceError, match="absent") as raised:
            origin("absent", CA_REPOSITORY_ARN=arn)
        assert "hush" not in str(raised.value)
    with pytest.raises(SourceError, match="not the ARN"):
        origin("inhouse", CA_REPOSITORY_ARN="wheels")
