"""Cortex projects: a cortex.yaml and the Python code that it names."""

from __future__ import annotations

from ...planning.archive import Key
from ...worker import imports

API: Key[str | None] = Key("api")
RELEASE: Key[str | None] = Key("cortex.release")
MOUNTS: Key[dict[str, str]] = Key("cortex.mounts")
POLL_S: Key[float] = Key("cortex.poll_s")


def prepare_imports() -> None:
    imports.stand_in("cortex_internal", f"{__package__}.internal")
