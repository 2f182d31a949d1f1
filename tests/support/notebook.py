"""A user's notebook, on a real SageMaker SDK. Only its variables and the SDK's config name rehost."""

import json
import os
import subprocess
import textwrap
from contextlib import contextmanager

from . import ASSETS, REPOSITORY, write

# Without a default bucket the SDKs ask STS at an address that no variable changes.
_SDK_CONFIG = """
SchemaVersion: "1.0"
SageMaker:
  PythonSDK:
    Modules:
      TelemetryOptOut: true
      Session: {DefaultS3Bucket: models, DefaultS3ObjectKeyPrefix: team}
"""
_SERVICES = "SAGEMAKER", "SAGEMAKER_RUNTIME", "CLOUDWATCH_LOGS"


class CellError(Exception):
    pass


class Notebook:
    def __init__(self, process, names):
        self._process, self._names = process, names
        self.printed = ""  # by the last cell

    def __call__(self, code, **names):
        """Runs a cell with these variables, and returns the value of its last line."""
        cell = {"code": textwrap.dedent(code), "names": self._names | names}
        print(json.dumps(cell, default=str), file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline())
        self.printed = reply["printed"]
        print(self.printed, end="")
        assert not reply["other_hosts"], reply
        if "error" in reply:
            raise CellError(reply["error"])
        return reply["value"]


@contextmanager
def opened(sdk, url, folder, names, variables):
    """Every cell has the `names`. The `variables` are added to the environment."""
    config = write(folder, {"config.yaml": _SDK_CONFIG}) / "config.yaml"
    variables = variables | {f"AWS_ENDPOINT_URL_{each}": url for each in _SERVICES}
    with subprocess.Popen(
        [ASSETS / sdk / "bin/python", "-I", REPOSITORY / "tests/support/run_cells.py"],
        cwd=folder,
        env=os.environ | variables | {"SAGEMAKER_USER_CONFIG_OVERRIDE": str(config)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield Notebook(process, names)
        finally:
            process.kill()
