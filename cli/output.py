"""Tables, progress bars and errors. Reports go to standard output, all else to standard error."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.progress import (
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TimeElapsedColumn,
)
from rich.table import Column, Table
from rich.text import Text

from ..handlers import secrets

Item = TypeVar("Item")
Result = TypeVar("Result")

_COLOURS = {
    "ok": "green",
    "ready": "green",
    "released": "green",
    "failed": "red",
    "canary": "yellow",
    "loading": "yellow",
    "needs": "yellow",
    "unsupported": "red",
}
_UNWRAPPED = 1000


class Unable(click.ClickException):
    """The command cannot run at all, as opposed to running and finding a problem."""

    exit_code = 2

    def format_message(self) -> str:
        return _printable(self.message)


def say(message: str = "") -> None:
    click.echo(_printable(message))


def note(message: str) -> None:
    # Pass sys.stderr explicitly: a progress bar replaces it, to print above itself.
    click.echo(_printable(message), sys.stderr)


def as_json(value: Any) -> None:
    click.echo(json.dumps(_without_secrets(value), indent=2))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(*[Column(name, overflow="fold") for name in headings], box=None, pad_edge=False)
    for row in rows:
        cells = ["-" if cell in (None, "") else _printable(str(cell)) for cell in row]
        grid.add_row(*[Text(cell, _COLOURS.get(cell, "")) for cell in cells])
    console = Console(width=None if Console().is_terminal else _UNWRAPPED)
    with console.capture() as drawn:
        console.print(grid)
    click.echo("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def label(named: Mapping[str, Any]) -> str:
    """Return a name for display.

    An endpoint gets a prefix, since a model may have the same name.
    """
    return f"Endpoint {named['name']}" if named["kind"] == "endpoint" else named["name"]


def short_version(version: str | None) -> str:
    """Shorten each part of a version: one for the source, and another for a separate script."""
    return "+".join(part[:8] for part in (version or "").split("+"))


def with_progress(
    label: str, work: Callable[[Item], Result], items: Sequence[Item], at_once: int
) -> list[Result]:
    """Run `map` on threads, with a progress bar if standard error is a terminal."""
    console, pool = Console(stderr=True), ThreadPoolExecutor(at_once)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    try:
        with Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        ) as bar:
            return list(bar.track(pool.map(work, items), len(items), description=label))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def progress_in_bytes(label: str, total: int) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        yield partial(bar.advance, bar.add_task(label, total=total))


@contextmanager
def spinner(label: str) -> Iterator[None]:
    """Show the elapsed time, if standard error is a terminal."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), label, TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        bar.add_task(label)
        yield


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return secrets.hidden(value) if isinstance(value, str) else value


def _printable(text: str) -> str:
    """Hide secrets, and escape the control characters that untrusted text may contain."""
    unsafe = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], secrets.hidden(text))
