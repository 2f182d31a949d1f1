"""The tokens that each release of TGI makes of a text or a chat."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import BadRequest
from ...runtimes.generation import Engine
from .errors import Refused
from .releases import Version

_BLOCK_START, _BLOCK_END = re.compile(r"(\{[%#])(?![-+])"), re.compile(r"(?<![-+])([%#]\})")


def encode(
    engine: Engine, version: Version, text: str, truncate: int | None = None, is_chat: bool = False
) -> list[int]:
    tokenizer = engine.tokenizer
    ids = engine.encode(text, add_special_tokens=not is_chat or version < (2, 3))
    if truncate and len(ids) > truncate:
        if version < (2,):  # The router cut the tokens, and passed their text on.
            text = engine.decode(ids[-truncate:], skip_special_tokens=False)
        # The tokenizer keeps the special tokens that it adds at either end.
        ids = tokenizer.encode(text, truncation=True, max_length=truncate)[-truncate:]
    if (2,) <= version < (2, 3) and ids[:2] == [tokenizer.bos_token_id] * 2:
        return ids[1:]
    return ids


def of_chat(engine: Engine, version: Version, messages: Sequence[Mapping[str, str]]) -> str:
    template: Any = engine.tokenizer.chat_template
    if not (template := template.get("default") if isinstance(template, dict) else template):
        raise Refused("Template error: template not found", "template_error")
    # TGI keeps the white space around a block, which transformers trims unless a plus forbids it.
    template = _BLOCK_END.sub(r"+\1", _BLOCK_START.sub(r"\1+", template))
    if version < (3, 1, 1):  # Templates then use a fixed date, for want of this function.
        template = "{% set strftime_now = undefined %}" + template
    try:
        text = engine.chat_text(
            messages, chat_template=template, add_generation_prompt=version >= (1, 4, 1)
        )
    except BadRequest as error:
        raise Refused(f"Template error: {error.message}", "template_error") from None
    if version >= (3,) and messages and messages[-1]["role"] == "assistant":
        before, begun, _ = text.rpartition(messages[-1]["content"] or text)
        return (before + begun).rstrip() if begun else text
    return text
