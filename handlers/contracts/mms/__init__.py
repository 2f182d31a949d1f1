"""Multi Model Server and TorchServe handlers: `handle(data, context)`, from a folder or a .mar."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from ...planning.archive import Key
from ...worker import imports

ENVELOPE: Key[str | None] = Key("envelope", only_for="a TorchServe handler")
RAW_BODY: Key[bool | None] = Key("raw_body")

_SENDERS = ("ts.handler_utils.utils", "ts.protocol.otf_message_handler")


def prepare_imports() -> None:
    for name in _SENDERS:
        imports.after_import(name, _patch_streaming)


def _patch_streaming(module: Any) -> None:
    module.send_intermediate_predict_response = import_module(".streaming", __package__).send
