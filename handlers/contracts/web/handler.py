"""Loads the application that `app` names, and waits until its /ping is healthy."""

from __future__ import annotations

import asyncio
import inspect
import os
import sys
import time
from dataclasses import replace
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from ....configs import LoadError
from ....sources.compat import removesuffix
from ...interface import Handler
from ...worker import usercode
from ...worker.placement import LoadInputs
from ..container.process import enter_container
from ..container.wsgi import Wsgi
from . import APP
from .asgi import Asgi
from .module import locate

# A 503 from /ping means that the application is still loading. Any other status than 200 fails the
# load after this many seconds.
_PING_GRACE_S = 5


def load(given: LoadInputs) -> Handler:
    archive = given.archive
    code, _ = locate(archive)
    enter_container(replace(given, script=None))
    usercode.lead_import_path(code)
    os.chdir(code)
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    address = str(APP.of(archive))
    try:
        app = _imported(address, given.script)
    except RuntimeError as error:
        # gunicorn imports an application before its loop runs, which allows asyncio.run(). The
        # uvicorn command imports it inside the loop, which allows asyncio.create_task().
        if str(error) != "no running event loop":
            raise
        sys.modules.pop(address.partition(":")[0], None)
        app = loop.run_until_complete(_imported_in_loop(address, given.script))
    is_async = any(map(inspect.iscoroutinefunction, (app, type(app).__call__)))
    handler = Asgi(app, loop) if is_async else Wsgi(app)
    deadline = time.monotonic() + _PING_GRACE_S
    while (response := handler.get("/ping")).status != 200:
        if response.status != 503 and time.monotonic() > deadline:
            raise LoadError(
                f"The application answers GET /ping with {response.status}, and must with 200 once "
                f"its model is loaded. The log may have the cause. {_gist(response.body)}".strip()
            )
        handler.pause(0.5)
    handler.ask_for_parameters(archive.env)
    return handler


async def _imported_in_loop(address: str, script: Path | None) -> Any:
    return _imported(address, script)


def _imported(address: str, script: Path | None) -> Any:
    module_name, _, name = address.partition(":")
    # Import by file where possible, so that pickles can find classes saved from __main__.
    is_file = script and script.stem == module_name
    module = usercode.import_file(script) if script and is_file else import_module(module_name)
    try:
        app = attrgetter(removesuffix(name, "()"))(module)
    except AttributeError:
        raise LoadError(f"`app` names {name}, which {module_name} does not define.") from None
    app = app() if name.endswith("()") else app
    if not callable(app):
        raise LoadError(f"{address} is a {type(app).__name__}, not a WSGI or ASGI application.")
    return app


def _gist(body: bytes) -> str:
    return (
        ""
        if body.lstrip().startswith(b"<")
        else " ".join(body[:300].decode(errors="replace").split())
    )
