"""Runs a custom container's WSGI or ASGI application inside the worker."""

from __future__ import annotations

from ...planning.archive import Key

APP: Key[str | None] = Key("app", names_server=True)
