"""The WSGI or ASGI application of someone's own container, called in the worker."""

from __future__ import annotations

from ...planning.archive import Key

APP: Key[str | None] = Key("app", names_server=True)
