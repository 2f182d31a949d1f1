"""Joins the model calls of several requests into one. This is the whole batching policy.

Each request runs in a greenlet on the model's thread. One that reaches a `SharedCall` pauses
there; when all have paused or finished, calls that belong together run as one, and their requests
go on. So a handler reads as if it served a lone request, and only one request's code ever runs.
"""

import contextvars
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from greenlet import GreenletExit, getcurrent, greenlet

from .errors import RequestError

Item = TypeVar("Item")
Result = TypeVar("Result")

DEFAULT_MAX_ROWS = 64
# Bounds the memory of one request that holds very many rows.
ROWS_AT_ONCE = 32


class SharedCall(Generic[Item, Result]):
    """A function over a list of items, called with one item at a time.

    `run` returns one result an item. It must leave the items unchanged: when it fails for
    several, it is tried again for each alone.
    """

    def __init__(
        self,
        run: Callable[[list[Item]], Sequence[Result]],
        max_rows: int,
        max_tokens: int | None = None,
    ) -> None:
        self.run = run
        self.max_rows = max_rows
        self.max_tokens = max_tokens

    def __call__(
        self, item: Item, *, key: Hashable = None, rows: int = 1, tokens: int = 0
    ) -> Result:
        """The result for `item`. Only items with equal keys are joined."""
        ticket = _Ticket(self, item, key, rows, tokens)
        while not ticket.done:
            _advance([ticket])
        if ticket.error is not None:
            raise ticket.error
        return ticket.result


def run_together(
    jobs: Iterable[tuple[Callable[[], object], Callable[[], bool]]], at_once: float = math.inf
) -> None:
    """Runs jobs, joining their shared calls. Each comes with a test that it is still wanted."""
    upcoming = deque(_Task(job, wanted) for job, wanted in jobs)
    paused: list[_Task] = []
    try:
        while upcoming or paused:
            for task in paused:
                task.resume()
            paused = [task for task in paused if not task.dead]
            while upcoming and len(paused) < at_once:
                task = upcoming.popleft()
                task.resume()
                if not task.dead:
                    paused.append(task)
            if paused:
                _advance([ticket for task in paused for ticket in task.tickets])
    finally:
        for task in paused:
            task.throw()


def map_together(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` for the rows of one request, whose shared calls join each other's and the batch's."""
    if len(items) == 1:
        return [function(items[0])]
    results: list[Any] = [None] * len(items)

    def job(index: int) -> Callable[[], None]:
        return lambda: results.__setitem__(index, function(items[index]))

    run_together(((job(index), lambda: True) for index in range(len(items))), ROWS_AT_ONCE)
    return results


@dataclass(slots=True, eq=False)
class _Ticket:
    call: SharedCall[Any, Any]
    item: Any
    key: Hashable
    rows: int
    tokens: int
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class _Task(greenlet):
    def __init__(self, job: Callable[[], object], wanted: Callable[[], bool]) -> None:
        super().__init__(job)
        self.gr_context = contextvars.copy_context()
        self.wanted = wanted
        self.tickets: list[_Ticket] = []

    def resume(self) -> None:
        if not self.wanted():
            self.throw()
        elif not self.tickets or any(ticket.done for ticket in self.tickets):
            self.switch()


def _advance(tickets: list[_Ticket]) -> None:
    """Returns when at least one of the tickets is done."""
    current = getcurrent()
    if isinstance(current, _Task) and current.parent is not None:
        current.tickets = tickets
        current.parent.switch()
    else:
        _execute(_first_group(tickets))


def _first_group(tickets: list[_Ticket]) -> list[_Ticket]:
    """The oldest ticket, however large, and those that fit beside it."""
    first, *others = tickets
    call, group, rows, tokens = first.call, [first], first.rows, first.tokens
    for ticket in others:
        if ticket.call is not call or ticket.key != first.key or rows + ticket.rows > call.max_rows:
            continue
        if call.max_tokens is None or tokens + ticket.tokens <= call.max_tokens:
            group.append(ticket)
            rows += ticket.rows
            tokens += ticket.tokens
    return group


def _execute(group: list[_Ticket]) -> None:
    try:
        results = group[0].call.run([ticket.item for ticket in group])
        if len(results) != len(group):
            raise RequestError(
                f"The batched call returned {len(results)} results for {len(group)} inputs. "
                "It must return one result an input."
            )
    except GreenletExit:
        raise
    except BaseException as error:  # A script's `sys.exit()` too fails only its own request.
        if len(group) == 1:
            group[0].done, group[0].error = True, error
            return
    else:
        for ticket, result in zip(group, results, strict=True):
            ticket.done, ticket.result = True, result
        return
    # Outside `except`, so that no caller's error is chained to another's.
    for ticket in group:
        _execute([ticket])
