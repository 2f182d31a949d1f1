"""Where a request's time goes. Handlers mark the start of each stage."""

import time
from contextvars import ContextVar
from typing import Literal

Stage = Literal["queue", "decode", "model", "encode"]

_current: ContextVar["Stages | None"] = ContextVar("stages", default=None)


class Stages:
    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = {"queue": 0, "decode": 0, "model": 0, "encode": 0}
        self._stage: Stage = "queue"
        self._since = time.perf_counter()

    def start(self) -> None:
        """Ends the wait. Time counts as the model's unless the handler marks its stages."""
        _current.set(self)
        self.enter("model")

    def enter(self, stage: Stage) -> None:
        now = time.perf_counter()
        self.seconds[self._stage] += now - self._since
        self._stage, self._since = stage, now

    def finish(self) -> str:
        """The value of a Server-Timing header."""
        self.enter(self._stage)
        return ", ".join(f"{stage};dur={s * 1000:.2f}" for stage, s in self.seconds.items())


def stage(name: Stage) -> None:
    if stages := _current.get():
        stages.enter(name)
