"""Models compiled by SageMaker Neo, on the DLR runtime."""

from __future__ import annotations

from ...planning.archive import Key
from ...worker import imports

RAW_BODY: Key[bool | None] = Key("raw_body")


def prepare_imports() -> None:
    imports.stand_in("dlr.counter.phone_home", f"{__package__}.phone_home")
