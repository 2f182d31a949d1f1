"""Batches the model calls of several requests. This is the whole batching policy.

Each request runs in a greenlet on the worker's main thread, and pauses when it reaches a
`BatchedCall`. Calls that belong together then run as one, on that thread or in a lane beside it,
and their requests go on. So a handler reads as if it served a lone request, and the code of only
one request runs at a time.
"""

from __future__ import annotations

import contextvars
import logging
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from greenlet import GreenletExit, getcurrent

from .. import timing
from ..errors import RequestError
from ..exiting import exit_on
from .greenlets import PaddedGreenlet

log = logging.getLogger("rehost")

Item = TypeVar("Item")
Result = TypeVar("Result")
if TYPE_CHECKING:
    Job = tuple[
        Callable[[], object], Callable[[], bool]
    ]  # the work, and whether it is still wanted

DEFAULT_MAX_ROWS = 64
# Bounds the memory of one request that holds very many rows.
ROWS_AT_ONCE = 32
# Bounds the memory of requests that take turns. Further requests wait at their first turn.
_MAX_TURNS = 16


class Miscounted(RequestError):
    """A batched call did not return one result for each item, which is no item's fault."""


class Lanes(Protocol):
    """Two threads that run batched calls while the main thread goes on with other requests."""

    def halves(self, tokens: Sequence[int]) -> Sequence[Sequence[int]]:
        """Split the calls' indices between the lanes. Return nothing if one batch is faster."""
        ...

    def in_use(self) -> AbstractContextManager[object]: ...

    def submit(self, work: Callable[[], None]) -> Future[None]: ...


class BatchedCall(Generic[Item, Result]):
    """Wraps a function over a list of items, so that each caller passes a single item.

    `run` returns one result per item. With `retry`, a batch that fails is tried again in halves, so
    `run` must leave the items unchanged. That is safe for a model's forward pass. User code may
    have side effects, so for it `retry` comes from the setting `batch.retry`.

    `is_step` marks a call that a request makes repeatedly, as for each token of a text. New
    requests are admitted between two steps, and streams catch up first so that they share the next
    step.
    """

    def __init__(
        self,
        run: Callable[[list[Item]], Sequence[Result]],
        max_rows: int,
        max_tokens: int | None = None,
        lanes: Lanes | None = None,
        retry: bool = True,
        is_step: bool = False,
    ) -> None:
        self.is_step = is_step
        self.run = run
        self.retry = retry
        self.max_rows = max_rows
        self.max_tokens = max_tokens
        self.lanes = lanes

    def __call__(
        self, item: Item, *, key: Hashable = None, rows: int = 1, tokens: int = 0
    ) -> Result:
        """The result for `item`. Only items with equal keys are batched."""
        ticket = _Ticket(self, item, key, rows, tokens)
        while not ticket.done:
            if not _pause([ticket]):
                _execute([ticket])
        if ticket.error is not None:
            raise ticket.error
        return ticket.result


class Scheduler:
    """Runs jobs on one thread, batching their calls. Any thread may add more meanwhile."""

    def __init__(
        self,
        at_once: float = math.inf,
        on_room: Callable[[], object] | None = None,
        on_pause: Callable[[], object] = lambda: None,
    ) -> None:
        self._at_once = at_once
        self._on_pause = on_pause  # called whenever all jobs have paused or ended
        self._on_room = on_room  # called when the scheduler is waiting and could start more jobs
        self._upcoming: deque[Job] = deque()
        self._spare: list[_Task] = []
        self._in_lanes: list[Future[None]] = []
        self._lane_mode = ExitStack()
        self._news = threading.Event()

    def add(self, jobs: Iterable[Job]) -> None:
        self._upcoming.extend(list(jobs))
        self.wake()

    def wake(self) -> None:
        """Wake the scheduler, because a job paused in `give_way` may resume, or was cancelled."""
        self._news.set()

    def run(self) -> None:
        paused: list[_Task] = []
        try:
            while self._upcoming or paused:
                self._news.clear()
                for task in paused:
                    task.resume()
                paused = [task for task in paused if not self._has_ended(task)]
                has_room = self._start_more(paused)
                self._on_pause()
                tickets = [ticket for task in paused for ticket in task.tickets]
                if any(task.gave_way_until for task in paused):
                    self._advance_beside_streams(paused, tickets, has_room)
                elif tickets and not _pause(tickets):
                    self._advance(tickets, has_room)
        finally:
            for task in paused:
                task.throw()
            self._lane_mode.close()

    def close(self) -> None:
        """End the spare greenlets now, since switching to one inside the collector can crash."""
        self._spare.clear()

    def _start_more(self, paused: list[_Task]) -> bool:
        """Start queued jobs, and return whether there is room for more.

        At most two batches may wait for a lane, since decoded requests take memory.
        """
        backlog = sum(task.backlog for task in paused)
        while (has_room := len(paused) < self._at_once and backlog < 2) and self._upcoming:
            task = self._spare.pop() if self._spare else _Task()
            task.begin(*self._upcoming.popleft())
            if not self._has_ended(task):
                paused.append(task)
                backlog += task.backlog
        return has_room

    def _has_ended(self, task: _Task) -> bool:
        """Whether the task's job has ended. If so, its greenlet is kept for another job."""
        if task.dead:
            return True
        if task.job is None:
            task.gr_context = None
            self._spare.append(task)
        return task.job is None

    def _advance_beside_streams(
        self, paused: list[_Task], tickets: list[_Ticket], has_room: bool
    ) -> None:
        """A stream may last long, so other requests are let in while it does."""
        if any(task.gave_way_until and task.gave_way_until() for task in paused):
            if any(ticket.call.is_step for ticket in tickets):
                return
            self.wake()  # So that `_advance` does not wait.
        self._advance(tickets, has_room)

    def _advance(self, tickets: list[_Ticket], has_room: bool) -> None:
        """Run one batch of the waiting calls, or give it to a free lane, or wait to be woken."""
        self._in_lanes = [future for future in self._in_lanes if not future.done()]
        waiting = [ticket for ticket in tickets if not (ticket.taken or ticket.done)]
        group = _first_group(waiting) if waiting else []
        lanes = group[0].call.lanes if group else None
        if group and group[0].call.is_step:
            if has_room and self._on_room:
                self._on_room()
            for call in dict.fromkeys(each.call for each in waiting if not each.call.lanes):
                _execute(_first_group([each for each in waiting if each.call is call]))
        elif group and not (lanes and self._in_lanes):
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
            if has_room and self._on_room:
                self._on_room()
            self._news.wait()

    def _hand_over(self, lanes: Lanes, group: list[_Ticket]) -> None:
        for ticket in group:
            ticket.taken = True
        self._in_lanes.append(lanes.submit(partial(_execute, group)))
        self._in_lanes[-1].add_done_callback(lambda _: self._news.set())


def run_batched(jobs: Iterable[Job], at_once: float = math.inf) -> None:
    scheduler = Scheduler(at_once)
    scheduler.add(jobs)
    with closing(scheduler):
        scheduler.run()


def never_pause_again() -> None:
    """Let no other request's code run until this request ends. Its model calls are not batched."""
    if task := _current_task():
        task.may_pause = False


def can_pause() -> bool:
    return (task := _current_task()) is not None and task.may_pause


def _current_task() -> _Task | None:
    current: Any = getcurrent()
    while isinstance(current, _Writer):
        current = current.parent
    return current if isinstance(current, _Task) else None


def give_way(until: Callable[[], bool]) -> bool:
    """Lets other requests run, and goes on once `until` holds. False if this one may not pause."""
    current = getcurrent()
    if not isinstance(current, _Task):
        return False
    current.gave_way_until = until
    try:
        return _pause([])
    finally:
        current.gave_way_until = None


def turns(at_once: int) -> BatchedCall[None, None]:
    """A call that does no work, and lets up to `at_once` requests take their next step together."""
    return BatchedCall(lambda nothing: nothing, at_once, is_step=True)


def take_turn() -> None:
    """In long work that is not batched, lets each other request take a step."""
    _TURN(None)


def as_iterator(make: Callable[[Callable[[Item], None]], None]) -> Generator[Item, None, None]:
    """Yields each item that `make` passes to the function it is given. Its calls are batched."""
    # A greenlet, not a thread, so that the model is still called from its one thread.
    writer = _Writer(make)
    writer.gr_context = contextvars.copy_context()
    sent: Any = lambda item: writer.parent.switch(([], item))  # noqa: E731  # pyright: ignore
    try:
        while True:
            writer.parent = getcurrent()
            news = writer.switch(sent)
            if writer.dead:
                return
            tickets, item = news
            sent = _pause(tickets) if tickets else (yield item)
    finally:
        if writer:
            writer.parent = getcurrent()
            writer.throw()


def map_batched(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` for the rows of one request, whose calls are batched like those of requests."""
    if len(items) == 1:
        return [function(items[0])]
    results: list[Any] = [None] * len(items)

    def job(index: int) -> Callable[[], None]:
        return lambda: results.__setitem__(index, function(items[index]))

    run_batched(((job(index), lambda: True) for index in range(len(items))), ROWS_AT_ONCE)
    return results


@dataclass(eq=False)
class _Ticket:
    call: BatchedCall[Any, Any]
    item: Any
    key: Hashable
    rows: int
    tokens: int
    taken: bool = False  # whether a lane has taken the call
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class _Task(PaddedGreenlet):
    """Runs one job after another, since Python maps and unmaps memory for each new greenlet."""

    def __init__(self) -> None:
        super().__init__(_run_jobs)
        self.clear()

    def clear(self) -> None:
        self.job: Callable[[], object] | None = None
        self.wanted: Callable[[], bool] = bool
        self.may_pause = True
        self.gave_way_until: Callable[[], bool] | None = None
        self.tickets: list[_Ticket] = []

    def begin(self, job: Callable[[], object], wanted: Callable[[], bool]) -> None:
        self.job, self.wanted = job, wanted
        self.gr_context = contextvars.copy_context()
        self.resume()

    @property
    def backlog(self) -> float:
        """How many batches this task's calls that are waiting for a lane would fill."""
        return sum(
            max(each.rows / each.call.max_rows, each.tokens / (each.call.max_tokens or math.inf))
            for each in self.tickets
            if each.call.lanes and not each.taken
        )

    def resume(self) -> None:
        if not self.wanted():
            # A cancelled task ends only after its call in a lane, so that a hang there is noticed.
            if not any(ticket.taken and not ticket.done for ticket in self.tickets):
                self.throw()
        elif self.gave_way_until:
            if self.gave_way_until():
                self.switch()
        elif not self.tickets or any(ticket.done for ticket in self.tickets):
            self.switch()


class _Writer(PaddedGreenlet):
    """Produces the items of `as_iterator`. When it must pause, the consumer pauses instead."""


_TURN = turns(_MAX_TURNS)


def _run_jobs() -> None:
    """Run a task's jobs.

    This is not a method, because a paused greenlet whose frame refers to itself is never collected.
    """
    current: Any = getcurrent
    while True:
        current().job()
        current().clear()
        current().parent.switch()


def _pause(tickets: list[_Ticket]) -> bool:
    """Inside a job, waits until one of the tickets is done. Outside, returns False."""
    current = getcurrent()
    if isinstance(current, _Writer) and current.parent is not None:
        return current.parent.switch((tickets, None))
    if not isinstance(current, _Task) or current.parent is None or not current.may_pause:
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
    will_retry, worker_pid = False, os.getpid()
    try:
        results = group[0].call.run([ticket.item for ticket in group])
        if len(results) != len(group):
            raise Miscounted(
                f"The batched call returned {len(results)} results for {len(group)} inputs. "
                "It must return one result an input."
            )
    except GreenletExit:
        raise
    except BaseException as error:  # A script's `sys.exit()` too fails only its own request.
        if os.getpid() != worker_pid:  # The script forked, and its child must not go on to serve.
            exit_on(error)
        will_retry = len(group) > 1 and group[0].call.retry
        if will_retry:
            _halve(group)
        elif len(group) > 1:
            _fail_together(group, error)
        else:
            group[0].error, group[0].done = error, True
    else:
        for ticket, result in zip(group, results):
            ticket.result, ticket.done = result, True
    finally:
        timing.progress(will_retry)


def _fail_together(group: list[_Ticket], error: BaseException) -> None:
    """The error's text and status may concern one caller's data, so only the log gets them."""
    log.error("A batch of %d requests failed.", len(group), exc_info=error)
    message = (
        f"This request's batch of {len(group)} failed with {type(error).__name__}, and any of them "
        "may be the cause. The model's log has the error. If the handler may safely see a request "
        "more than once, set `batch.retry: true`, and only the bad request fails."
    )
    for ticket in group:
        ticket.error = RequestError(error.message if isinstance(error, Miscounted) else message)
        ticket.done = True


def _halve(group: list[_Ticket]) -> None:
    """Requeue each half under its own key, so that bisection finds a bad item in few calls."""
    middle = len(group) // 2
    for half in (group[:middle], group[middle:]):
        key = object()
        for ticket in half:
            ticket.key = key
    for ticket in group:
        ticket.taken = False
