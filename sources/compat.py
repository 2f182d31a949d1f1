"""Backports of methods that Python 3.8 lacks, for the modules that a worker imports."""

from __future__ import annotations

from pathlib import PurePath


def removeprefix(text: str, prefix: str) -> str:
    return text[len(prefix) :] if text.startswith(prefix) else text


def removesuffix(text: str, suffix: str) -> str:
    return text[: len(text) - len(suffix)] if text.endswith(suffix) else text


def is_relative_to(path: PurePath, folder: PurePath) -> bool:
    return path == folder or folder in path.parents
