"""The processes that a replica's workers are forked from. Models with the same set-up share one."""

import asyncio
import json
import logging
import os
import re
import socket
import subprocess
import threading
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...handlers import worker
from ...handlers.planning.launch import Launch
from ...sources.environments import environment
from ...sources.environments.environment import Environment
from .janitor import Janitor
from .output import Output

log = logging.getLogger("rehost")

_BOOT = str(Path(worker.__file__).with_name("boot.py"))


class Parent:
    """The replica's side of `handlers.worker.parent`."""

    def __init__(self, command: list[str], variables: dict[str, str], folder: Path) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        reading, writing = os.pipe()
        with theirs, open(writing, "wb") as output:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=variables,
                pass_fds=[theirs.fileno()],
                # Keep Ctrl-C from reaching it, so that requests can finish.
                start_new_session=True,
            )
        self.output = Output(reading)
        self.users: set[object] = set()
        self.has_answered = False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="launcher")

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    async def ask(self, command: dict[str, Any], descriptors: list[int]) -> int | None:
        """Send a command, and close `descriptors`.

        Return the answer, or None if the parent has ended.
        """

        def exchange() -> int | None:
            try:
                socket.send_fds(self._control, [json.dumps(command).encode()], descriptors)
                answer = int(self._control.recv(64))
                self.has_answered = True
                return answer
            except (OSError, ValueError):
                return None
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)

        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(exchange)))

    async def wait(self) -> int:
        code = await asyncio.to_thread(self.process.wait)
        self.output.close()
        self._control.close()
        return code


class Parents:
    def __init__(self) -> None:
        self.janitor = Janitor()
        self._executables: dict[Environment, str] = {}
        self._preparing = threading.Lock()
        self._running: dict[Hashable, Parent] = {}
        self._ending: set[asyncio.Task[int]] = set()

    def prepare(self, packages: Environment) -> None:
        """Make this replica's copy of the environment. This blocks the first time."""
        with self._preparing:
            if packages not in self._executables:
                folder = self.janitor.folder / f"python{len(self._executables) or ''}"
                self._executables[packages] = environment.private(folder, packages).executable

    def get_or_start(self, launch: Launch, packages: Environment) -> Parent:
        executable, python = self._executables[packages], packages.python
        variables = launch.variables(python.variables())
        programs = [os.path.dirname(each) for each in (executable, python.executable)]
        variables["PATH"] = os.pathsep.join([*programs, variables.get("PATH", os.defpath)])
        variables["VIRTUAL_ENV"] = os.path.dirname(programs[0])
        variables.setdefault("TMPDIR", str(self.janitor.folder))
        # Models share a parent only if they preload the same libraries, since a script may
        # configure a library before it imports it.
        imported = frozenset(re.split("[.:]", entry)[0] for entry in launch.plan.preload)
        key = frozenset(variables.items()), launch.plan.recipe.loader, imported
        if key in self._running and not self._running[key].is_alive:
            log.warning("The workers' parent process has ended, so another is started.")
            self.janitor.forget(self._running.pop(key).process.pid)
        if key not in self._running:
            self._end_unused()
            self._running[key] = Parent(
                [executable, _BOOT, launch.name], variables, self.janitor.folder
            )
            self.janitor.watch(self._running[key].process.pid)
        return self._running[key]

    @property
    def pids(self) -> list[int]:
        return [parent.process.pid for parent in self._running.values()]

    async def close(self) -> None:
        await asyncio.to_thread(self.janitor.clean_up)
        await asyncio.gather(*self._ending, *[parent.wait() for parent in self._running.values()])

    def _end_unused(self) -> None:
        """End the unused parents, except the newest, which a similar model may soon need."""
        for key in [key for key, parent in self._running.items() if not parent.users][:-1]:
            parent = self._running.pop(key)
            parent.process.kill()
            self.janitor.forget(parent.process.pid)
            self._ending.add(task := asyncio.create_task(parent.wait()))
            task.add_done_callback(self._ending.discard)
