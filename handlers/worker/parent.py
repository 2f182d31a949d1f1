"""The process that a replica's workers are forked from. It runs none of the model's code.

It imports the libraries once, so that a new worker starts at once and shares their memory.
"""

from __future__ import annotations

import array
import gc
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from .. import acceleration
from ..exiting import exit_on
from ..planning.archive import Options
from ..planning.launch import Launch
from . import imports, logs, loop, repairs
from .permits import Permits

# Sent with each `fork`: the `Launch`, the worker's socket and permits, and a pipe for its output.
_DESCRIPTORS = 4


def main() -> None:
    """Answers each command with one number: `fork` with a process id, `end` with an exit code."""
    control = socket.socket(fileno=int(sys.argv[2]))
    control.set_inheritable(False)
    del sys.argv[1:]  # Scripts that are also training scripts parse the command line on import.
    logs.start()
    imports.prepare()
    repairs.register()
    imported = 0
    while True:
        command, descriptors = _receive(control)
        if "fork" in command:
            with open(descriptors.pop(0)) as given:
                launch = Launch.from_json(json.load(given))
            with imports.rarely_collecting():
                _preload(launch)
            if len(sys.modules) > imported:
                # A garbage collection in a worker would touch every object, and so copy every
                # shared page.
                gc.collect()
                gc.freeze()
                imported = len(sys.modules)
            answer = _fork(launch, Path(command["fork"]), control, descriptors)
        elif "end" in command:
            answer = _end(int(command["end"]))
        else:
            os._exit(0)  # The replica has gone.
        control.send(str(answer).encode())


def _preload(launch: Launch) -> None:
    recipe = launch.plan.recipe
    # Importing a library may start CUDA, which a forked process cannot use.
    if launch.gpu:
        return
    # A library may read such a variable at import, and each worker has its own folder.
    if any(path in value for path in recipe.fixed_paths for value in launch.private_values):
        return
    if recipe.runs_jobs and not launch.job:  # Its worker only takes submissions.
        return
    with suppress(Exception):  # The worker meets the same failure, and reports it.
        for entry in launch.plan.preload:
            module, _, name = entry.partition(":")
            getattr(import_module(module), name, None)
        acceleration.preload(Options.of(launch.plan.settings))


def _receive(control: socket.socket) -> tuple[dict[str, Any], list[int]]:
    descriptors = array.array("i")
    space = socket.CMSG_SPACE(_DESCRIPTORS * descriptors.itemsize)
    data, attached, _, _ = control.recvmsg(1 << 13, space)
    for _, _, packed in attached:
        descriptors.frombytes(packed)
    return json.loads(data or "{}"), list(descriptors)


def _fork(launch: Launch, folder: Path, control: socket.socket, descriptors: list[int]) -> int:
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        control.close()
        _become_worker(launch, folder, *descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    with suppress(OSError):  # The worker does the same, and either may come first.
        os.setpgid(pid, pid)
    return pid


def _become_worker(
    launch: Launch, folder: Path, channel: int, permits: int, output: int
) -> NoReturn:
    try:
        os.setpgid(0, 0)  # The programs that it starts end with it, as one group.
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.set_inheritable(channel, False)
        os.set_inheritable(permits, False)
        _reseed()
        loop.run(launch, folder, socket.socket(fileno=channel), Permits(permits))
    except BaseException as error:  # Also `sys.exit()` in a signal handler of the script's.
        exit_on(error)
    os._exit(0)


def _reseed() -> None:
    """Otherwise every worker would draw the same random numbers."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _end(pid: int) -> int:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
