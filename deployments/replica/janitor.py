"""A replica's working folder, and a process that cleans up however the replica ends."""

import os
import subprocess
import tempfile
from pathlib import Path

from ...sources import cache

# The script reads lines that each list all process groups. When its input closes, even because the
# replica was killed, it kills those groups and deletes the folder. The subshell survives Ray's
# killing of a replica's direct children.
_SCRIPT = """(
    while read -r line; do groups=$line; done
    for group in $groups; do kill -s KILL -- "-$group"; done
    rm -rf "$1" || { sleep 1; chmod -R u+rwx "$1"; rm -rf "$1"; }
); :"""


class Janitor:
    def __init__(self) -> None:
        home = cache.folder("work")
        with cache.locked(home):
            cache.remove_unused(home)  # Remove folders left by a loss of power.
            self.folder = Path(tempfile.mkdtemp(prefix="", dir=home)).resolve()
            self._held = cache.hold(self.folder)
        self._groups: set[int] = set()
        self._process = self._start()
        self._is_done = False

    def watch(self, group: int) -> None:
        self._groups.add(group)
        self._send_groups()

    def forget(self, group: int) -> None:
        self._groups.discard(group)
        self._send_groups()

    def clean_up(self) -> None:
        """Clean up now. Use a new process, since the waiting one may have been killed."""
        self._is_done = True
        self._start().communicate(self._line())
        self._groups.clear()
        self._send_groups()
        self._kill()
        os.close(self._held)

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "rehost-janitor", self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
            pass_fds=[self._held],
            start_new_session=True,
        )

    def _kill(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _line(self) -> bytes:
        return " ".join(map(str, self._groups)).encode() + b"\n"

    def _send_groups(self) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.write(self._line())
        except (BrokenPipeError, ValueError):  # The janitor was killed, or has already cleaned up.
            if not self._is_done:
                self._kill()
                self._process = self._start()
                self._send_groups()
