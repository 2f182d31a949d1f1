"""Runs Python inside a model's own environment: `python -m rehost.handlers.launch ARGUMENT...`.

A replica with unmet pins has this as its `py_executable`, so the environment is built on
whichever node it lands on, before Ray's worker imports anything.
"""

import base64
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ..configs import ModelArgs
from ..sources import environment
from . import planning

COMMAND = (sys.executable, "-m", f"{__package__}.launch")
_ARGS = "REHOST_LAUNCH_ARGS"


def variables(args: ModelArgs) -> dict[str, str]:
    """What `COMMAND` needs in its environment. Encoded, because Ray expands ${...} in values."""
    return {_ARGS: base64.b64encode(args.model_dump_json(exclude_unset=True).encode()).decode()}


def given_args() -> ModelArgs:
    return ModelArgs.model_validate_json(base64.b64decode(os.environ[_ARGS]))


def _python() -> Path:
    plan = planning.plan(given_args())
    return environment.python_for(plan.pins, plan.archive.env)


def main(arguments: list[str]) -> None:
    if not arguments:
        _python()
        return
    # Ray kills a worker that takes a minute to start. In its own session the build outlives that.
    built = subprocess.run(COMMAND, start_new_session=True, capture_output=True).returncode == 0
    with suppress(Exception):
        if built:
            environment.enter(_python(), arguments)
    # Loading meets the same failure, and can report it where the operator will look.
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
