from __future__ import annotations

from ...interface import Handler
from ...worker.placement import LoadInputs
from ..container.defaults import Defaults
from ..container.handler import ScriptHandler
from ..container.process import enter_container


def load(given: LoadInputs) -> Handler:
    enter_container(given)
    return ScriptHandler(given, Defaults(given.archive, given.placement))
