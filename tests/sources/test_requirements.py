import subprocess
import sys

import pytest
from rehost.sources import SourceError, environment, requirements
from support import OFFLINE_PIP, write
from support.wheels import wheel


def test_files_are_read_as_people_save_them(tmp_path):
    text = (
        "# note\r\nnumpy>=1 \\\r\n --hash=sha256:00  # why\r\n\r\n-r more.txt\r\n./lib/own.whl\r\n"
    )
    files = {"r.txt": text.encode("utf-16"), "more.txt": "\ufeffsix", "lib/own.whl": ""}
    found = list(requirements.read(write(tmp_path, files) / "r.txt"))
    assert found == ["numpy>=1", "six", str(tmp_path / "lib/own.whl")]


def test_pins_are_sorted_by_what_they_need():
    lines = [
        "numpy",
        "numpy==1.23.5",
        "ray==1.0",
        "protobuf<4",
        "Left_Out==1",
        "x; python_version<'3'",
        "--pre",
    ]
    pins = requirements.sort(lines, ["left-out"])
    assert pins == requirements.Pins(
        ["numpy"], ["numpy==1.23.5"], ["ray==1.0", "protobuf<4"], ["--pre"]
    )


def test_nothing_is_built_when_everything_is_installed():
    python = environment.python_for(requirements.sort(["numpy>=2", "torch"]), {"PIP_NO_INDEX": "1"})
    assert str(python) == sys.executable


def test_an_environment_holds_only_what_differs_and_is_built_once(tmp_path):
    wheel(tmp_path, "dial", "1.0", requires=["numpy"])
    pins = requirements.sort(["dial==1.0"])
    python = environment.python_for(pins, OFFLINE_PIP | {"PIP_FIND_LINKS": str(tmp_path)})
    code = "import dial, numpy, rehost.configs; print(dial.VERSION)"
    assert subprocess.check_output([python, "-c", code], text=True) == "1.0\n"
    assert not list(python.parents[1].rglob("numpy"))
    assert environment.python_for(pins, OFFLINE_PIP) == python


def test_a_dependency_cannot_replace_what_ray_needs(tmp_path):
    wheel(tmp_path, "pushy", "1.0", requires=["protobuf==0.1"])
    wheel(tmp_path, "protobuf", "0.1")
    with pytest.raises(SourceError, match="pushy==1.0.*requirements: skip"):
        environment.python_for(
            requirements.sort(["pushy==1.0"]), OFFLINE_PIP | {"PIP_FIND_LINKS": str(tmp_path)}
        )
