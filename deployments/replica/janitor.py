"""A folder for one replica, which goes with its workers when the replica ends in any way."""

import os
import subprocess
import tempfile
from pathlib import Path

from ...sources import cache

# It reads process groups, a whole list to a line, and acts when its input closes. That happens even
# if the replica is killed. The subshell survives Ray's killing of a replica's direct children.
_SCRIPT = """(
    while read -r line; do groups=$line; done
    for group in $groups; do kill -s KILL -- "-$group"; done
    rm -rf "$1" || { sleep 1; chmod -R u+rwx "$1"; rm -rf "$1"; }
); :"""


class Janitor:
    def __init__(self) -> None:
        home = cache.folder("work")
        with cache.locked(home):
            cache.remove_unused(home)  # What a loss of power left.
            self.folder = Path(tempfile.mkdtemp(prefix="", dir=home)).resolve()
            self._held = cache.hold(self.folder)
        self._groups: set[int] = set()
        self._process = self._start()
        self._is_done = False

    def watch(self, group: int) -> None:
        self._groups.add(group)
        self._tell()

    def forget(self, group: int) -> None:
        self._groups.discard(group)
        self._tell()

    def clean_up(self) -> None:
        """A new process does the work, since the one that waited may have been killed."""
        self._is_done = True
        self._start().communicate(self._line())
        self._groups.clear()
        self._tell()
        self._dismiss()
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

    def _dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _line(self) -> bytes:
        return " ".join(map(str, self._groups)).encode() + b"\n"

    def _tell(self) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.write(self._line())
        except (BrokenPipeError, ValueError):  # It was killed, or has cleaned up.
            if not self._is_done:
                self._dismiss()
                self._process = self._start()
                self._tell()
