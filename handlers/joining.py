"""Joins the model calls of several requests into one. This is the whole batching policy.

Each request runs in a greenlet on the model's thread, and pauses when it reaches a `SharedCall`.
Calls that belong together then run as one, on that thread or in a lane beside it, and their
requests go on. So a handler reads as if it served a lone request, and only one request's code ever
runs.
"""

import contextvars
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from greenlet import GreenletExit, getcurrent, greenlet

from .errors import RequestError

Item = TypeVar("Item")
Result = TypeVar("Result")
Job = tuple[Callable[[], object], Callable[[], bool]]  # the work, and whether it is still wanted

DEFAULT_MAX_ROWS = 64
# Bounds the memory of one request that holds very many rows.
ROWS_AT_ONCE = 32


class Lanes(Protocol):
    """Two threads that run joined calls while the model's thread goes on with other requests."""

    def halves(self, tokens: Sequence[int]) -> Sequence[Sequence[int]]:
        """The indices for each lane, or none if these calls are quicker as one."""
        ...

    def in_use(self) -> AbstractContextManager[object]: ...

    def submit(self, work: Callable[[], None]) -> Future[None]: ...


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
        lanes: Lanes | None = None,
    ) -> None:
        self.run = run
        self.max_rows = max_rows
        self.max_tokens = max_tokens
        self.lanes = lanes

    def __call__(
        self, item: Item, *, key: Hashable = None, rows: int = 1, tokens: int = 0
    ) -> Result:
        """The result for `item`. Only items with equal keys are joined."""
        ticket = _Ticket(self, item, key, rows, tokens)
        while not ticket.done:
            if not _pause([ticket]):
                _execute([ticket])
        if ticket.error is not None:
            raise ticket.error
        return ticket.result


class Runner:
    """Runs jobs on one thread, joining their shared calls. Any thread may add more meanwhile."""

    def __init__(self, at_once: float = math.inf, on_room: Callable[[], object] = tuple) -> None:
        self._at_once = at_once
        self._on_room = on_room  # called when it waits for the lanes and could start more jobs
        self._upcoming: deque[Job] = deque()
        self._in_lanes: list[Future[None]] = []
        self._lane_mode = ExitStack()
        self._news = threading.Event()

    def add(self, jobs: Iterable[Job]) -> None:
        self._upcoming.extend(list(jobs))
        self._news.set()

    def run(self) -> None:
        paused: list[_Task] = []
        try:
            while self._upcoming or paused:
                self._news.clear()
                for task in paused:
                    task.resume()
                paused = [task for task in paused if not task.dead]
                has_room = self._start_more(paused)
                tickets = [ticket for task in paused for ticket in task.tickets]
                if tickets and not _pause(tickets):
                    self._advance(tickets, has_room)
        finally:
            for task in paused:
                task.throw()
            self._lane_mode.close()

    def _start_more(self, paused: list["_Task"]) -> bool:
        """Says if room is left. Decoded requests take memory, so two groups wait for the lanes."""
        backlog = sum(task.backlog for task in paused)
        while (has_room := len(paused) < self._at_once and backlog < 2) and self._upcoming:
            task = _Task(*self._upcoming.popleft())
            task.resume()
            if not task.dead:
                paused.append(task)
                backlog += task.backlog
        return has_room

    def _advance(self, tickets: list["_Ticket"], has_room: bool) -> None:
        """Runs a group of the calls, or gives it to a free lane, or waits for news."""
        self._in_lanes = [future for future in self._in_lanes if not future.done()]
        waiting = [ticket for ticket in tickets if not (ticket.taken or ticket.done)]
        group = _first_group(waiting) if waiting else []
        lanes = group[0].call.lanes if group else None
        if group and not (lanes and self._in_lanes):
            self._lane_mode.close()
            if lanes and (halves := lanes.halves([ticket.tokens for ticket in group])):
                for half in halves:
                    self._hand_over(lanes, [group[index] for index in half])
                self._lane_mode.enter_context(lanes.in_use())
            else:
                _execute(group)
        elif lanes and len(self._in_lanes) == 1:
            self._hand_over(lanes, group)
        else:
            if has_room:
                self._on_room()
            self._news.wait()

    def _hand_over(self, lanes: Lanes, group: list["_Ticket"]) -> None:
        for ticket in group:
            ticket.taken = True
        self._in_lanes.append(lanes.submit(partial(_execute, group)))
        self._in_lanes[-1].add_done_callback(lambda _: self._news.set())


def run_together(jobs: Iterable[Job], at_once: float = math.inf) -> None:
    runner = Runner(at_once)
    runner.add(jobs)
    runner.run()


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
    taken: bool = False  # by a lane
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class _Task(greenlet):
    def __init__(self, job: Callable[[], object], wanted: Callable[[], bool]) -> None:
        super().__init__(job)
        self.gr_context = contextvars.copy_context()
        self.wanted = wanted
        self.tickets: list[_Ticket] = []

    @property
    def backlog(self) -> float:
        """How many groups its calls that wait for a lane would fill."""
        return sum(
            max(each.rows / each.call.max_rows, each.tokens / (each.call.max_tokens or math.inf))
            for each in self.tickets
            if each.call.lanes and not each.taken
        )

    def resume(self) -> None:
        if not self.wanted():
            # While a lane works for it, it counts as running: that is how a hang there is seen.
            if not any(ticket.taken and not ticket.done for ticket in self.tickets):
                self.throw()
        elif not self.tickets or any(ticket.done for ticket in self.tickets):
            self.switch()


def _pause(tickets: list[_Ticket]) -> bool:
    """Inside a job, waits until one of the tickets is done. Outside, returns False."""
    current = getcurrent()
    if not isinstance(current, _Task) or current.parent is None:
        return False
    current.tickets = tickets
    current.parent.switch()
    return True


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
            group[0].error, group[0].done = error, True
            return
    else:
        for ticket, result in zip(group, results, strict=True):
            ticket.result, ticket.done = result, True
        return
    # Outside `except`, so that no caller's error is chained to another's.
    for ticket in group:
        _execute([ticket])
