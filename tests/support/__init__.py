"""Helpers that the tests share."""

import csv
import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

# Tests and workers signal each other through files, and what a worker writes in /tmp is private.
os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/var/tmp")

REPOSITORY = Path(__file__).parents[2]
ASSETS = Path(sys.prefix) / "test-assets"
SENTIMENT = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"
JSON, CSV, NPY = "application/json", "text/csv", "application/x-npy"
OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(ASSETS / "wheels")}
OLD_PIP = OFFLINE_PIP | {"PIP_FIND_LINKS": str(ASSETS / "wheels-3.8")}


def rehost(*arguments, cwd=None):
    command = [Path(sys.executable).with_name("rehost"), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def write(folder, files):
    """Writes {relative path: text or bytes} below `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        )
    return folder


def tar(path, files):
    """Packs {name: text, bytes, or a function that edits the entry}."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if callable(content):
                content(entry)
                content = b""
            data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def npy(value, **options):
    out = io.BytesIO()
    np.save(out, value, **options)
    return out.getvalue()


def from_npy(body):
    return np.load(io.BytesIO(body))


def image_bytes(image, image_format="PNG"):
    out = io.BytesIO()
    image.save(out, image_format)
    return out.getvalue()


def close_to(expected, tolerance=1e-4):
    """Compares structure, texts and integers exactly, and floats within the tolerance."""
    if isinstance(expected, dict):
        return {key: close_to(value, tolerance) for key, value in expected.items()}
    if isinstance(expected, list):
        return [close_to(value, tolerance) for value in expected]
    if isinstance(expected, float | np.floating):
        return pytest.approx(float(expected), abs=tolerance)
    return expected


def parsed(body, content_type):
    if content_type == JSON:
        return json.loads(body)
    if content_type == NPY:
        return from_npy(body).tolist()

    def cell(text):
        try:
            return float(text)
        except ValueError:
            return text

    return [[cell(text) for text in row] for row in csv.reader(io.StringIO(body.decode()))]


def eventually(condition, timeout_s=120, explain=lambda: ""):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Not so after {timeout_s} s. {explain()}"
        time.sleep(0.1)
    return result


def is_alive(process):
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
