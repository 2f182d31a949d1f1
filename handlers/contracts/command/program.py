"""Starts a model's program as its container did."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path

from ....configs import LoadError
from ....sources import layout
from ....sources.workspace.fixed_paths import FixedPaths
from ...planning.archive import Archive
from ...runtimes.program import Program
from . import COMMAND, words

log = logging.getLogger("rehost")

_USUAL_PORT = 8080


def start(archive: Archive, fixed_paths: FixedPaths) -> Program:
    """Start the program, and return once it is healthy."""
    given = list(COMMAND.of(archive) or ())
    program = Program(Path(given[0]).name, "/ping", archive.options.timeout_s)
    folder, files = words.own_files(archive)
    for path in {*files.values(), *filter(words.is_script, layout.files(folder))}:
        _make_runnable(path, fixed_paths)
    port = re.compile(rf"\${words.PORT_VARIABLE}\b|\${{{words.PORT_VARIABLE}}}")
    command = [port.sub(str(program.port), fixed_paths.in_text(word)) for word in given]
    if 0 in files:
        command[0] = str(files[0])
    ports = {
        words.PORT_VARIABLE: str(program.port),
        "SAGEMAKER_SAFE_PORT_RANGE": f"{program.spare_ports[0]}-{program.spare_ports[-1]}",
    }
    try:
        program.start(command, folder, {**os.environ, **ports})
    except OSError as error:
        raise LoadError(
            f"{given[0]} cannot be started: {error.strerror}. It must be a program among the "
            "model's files, with a #! line if it is a script, or one on every node's PATH."
        ) from None
    _wait_for_its_own_port(program)
    return program


def _wait_for_its_own_port(program: Program) -> None:
    misses = 0

    def look_at_ports() -> None:
        nonlocal misses
        ports = {port for _, port in program.addresses()}
        misses = misses + 1 if _USUAL_PORT in ports and program.port not in ports else 0
        if misses > 20:
            raise LoadError(
                f"{program.name} listens on {_USUAL_PORT}, which models cannot share. It must "
                f"take its port from {words.PORT_VARIABLE}, or from ${words.PORT_VARIABLE} in "
                "`command`. For a Flask or FastAPI application, set `app` instead."
            )

    program.wait_until_healthy(look_at_ports)
    if {("0.0.0.0", program.port), ("::", program.port)} & program.addresses():
        log.warning(
            "%s listens on all interfaces, where port %d needs no API key. Have it listen on "
            "127.0.0.1.",
            program.name,
            program.port,
        )


def _make_runnable(path: Path, fixed_paths: FixedPaths) -> None:
    """Make a file executable, and rewrite the container's paths in it if it is a script.

    Zip files and S3 lose the execute permission, and so far only .py files have been rewritten.
    """
    if words.is_script(path):
        content = path.read_bytes().replace(b"\r\n", b"\n")
        if words.is_python(path):
            # Replace the container's interpreter with the model's, which is first on PATH.
            content = re.sub(rb"\A#!/\S*python[\d.]*", b"#!/usr/bin/env python", content)
            content = content if path.suffix == ".py" else fixed_paths.in_source(content, path.name)
        else:
            content = os.fsencode(fixed_paths.in_text(os.fsdecode(content)))
        path.unlink()  # The file may be a link, whose target must not change.
        path.write_bytes(content)
    path.chmod(0o700)
