"""Builds a prompt's tokens from a text or a chat, as each release of TGI does."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import BadRequest
from ...runtimes.generation import Engine
from .errors import Refused
from .releases import Version

_BLOCK_START, _BLOCK_END = re.compile(r"(\{[%#])(?![-+])"), re.compile(r"(?<![-+])([%#]\})")


def fitted(engine: Engine, version: Version, ids: list[int], truncate: int | None) -> list[int]:
    """Truncate the prompt's tokens, and drop a doubled BOS token, as this release does."""
    if truncate and len(ids) > truncate:
        if version < (2,):  # TGI's router truncated the tokens, and passed them on as text.
            ids = engine.encode(engine.decode(ids[-truncate:], skip_special_tokens=False))
        # Keep the special tokens, such as BOS, that the tokenizer puts at the start.
        is_added = engine.tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        front = min(is_added.index(0), truncate)
        ids = ids[:front] + ids[front + max(len(ids) - truncate, 0) :]
    if (2,) <= version < (2, 3) and ids[:2] == [engine.tokenizer.bos_token_id] * 2:
        return ids[1:]
    return ids


def of_chat(engine: Engine, version: Version, messages: Sequence[Mapping[str, str]]) -> str:
    template: Any = engine.tokenizer.chat_template
    if not (template := template.get("default") if isinstance(template, dict) else template):
        raise Refused("Template error: template not found", "template_error")
    # TGI keeps the white space around a Jinja block. transformers trims it unless the tag has a
    # plus.
    template = _BLOCK_END.sub(r"+\1", _BLOCK_START.sub(r"\1+", template))
    # Earlier releases lack strftime_now, so templates fall back to a fixed date.
    if version < (3, 1, 1):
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
