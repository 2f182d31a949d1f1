"""Lets a request pause inside `generate`, between two tokens, on any release of torch."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from ...batching import scheduler

Item = TypeVar("Item")

# True if no user code can have seeded torch, so that requests may sample in any order.
draws_unseeded = ContextVar("draws_unseeded", default=False)


def call_unseeded(function: Callable[..., Item], *values: Any) -> Item:
    earlier = draws_unseeded.set(True)
    try:
        return function(*values)
    finally:
        draws_unseeded.reset(earlier)


def as_it_is_made(make: Callable[[Callable[[Item], None]], None]) -> Generator[Item, None, None]:
    """Yields each item that `make` passes to the function it is given."""
    has_gradients = torch.is_grad_enabled()

    def run(send: Callable[[Item], None]) -> None:
        def send_in_usual_modes(item: Item) -> None:
            with _usual_modes(has_gradients):
                send(item)

        make(send_in_usual_modes)

    return scheduler.as_iterator(run)


def take_turn() -> None:
    """Lets the other requests take a step."""
    with _usual_modes(True):
        scheduler.take_turn()


def between_tokens(made: Any, *_: Any, **__: Any) -> Any:
    """A stopping criterion for `generate` that never stops it, but lets other requests run."""
    take_turn()
    return made.new_zeros(len(made), dtype=torch.bool)


@contextmanager
def _usual_modes(has_gradients: bool) -> Iterator[None]:
    """Reset torch's inference and gradient modes, since other requests share this thread."""
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        yield
