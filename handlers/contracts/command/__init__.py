"""Any program that serves /ping and /invocations, supervised by the worker."""

from __future__ import annotations

from ...planning.archive import Key

COMMAND: Key[list[str] | None] = Key("command", names_server=True)
