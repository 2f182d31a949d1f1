"""What TGI takes from a model's files, besides its weights."""

from __future__ import annotations

import re
from pathlib import Path

from ....configs import LoadError
from ..container import hub
from .releases import Release, Undecided, Version

# These tokenizer classes do not clean up spaces by default in any release of transformers.
_PLAIN_TOKENIZERS = ("CodeLlama", "Gemma", "Llama", "Qwen2")


def listed_end_ids(folder: Path, release: Release) -> list[int]:
    """Return generation_config.json's list of EOS token ids, if this release reads it.

    The list replaces the tokenizer's single EOS token.
    """
    listed = hub.config(folder, "generation_config.json").get("eos_token_id")
    is_llama = hub.config(folder).get("model_type") == "llama"

    def rule(version: Version) -> list[int]:
        is_read = isinstance(listed, list) and version >= ((2, 0, 2) if is_llama else (2, 2))
        return list(listed or ()) if is_read else []

    try:
        return release.decide(rule, "whether the end tokens of generation_config.json count")
    except Undecided as error:
        raise LoadError(str(error)) from None


def cleans_up_spaces(folder: Path, release: Release) -> bool:
    """Whether the image's transformers drops spaces before punctuation when it decodes."""
    saved = hub.config(folder, "tokenizer_config.json")
    is_plain = str(saved.get("tokenizer_class")).startswith(_PLAIN_TOKENIZERS)
    return bool(saved.get("clean_up_tokenization_spaces", not (is_plain or release.since(2, 3, 1))))


def hub_task(folder: Path) -> str:
    """The Hub takes a repository's task from its card, or else from its architecture."""
    card = folder / "README.md"
    text = card.read_text("utf-8", errors="replace") if card.is_file() else ""
    if named := re.search(r"^pipeline_tag: *['\"]?([\w-]+)", text, re.M):
        return named[1]
    architectures = "".join(hub.config(folder).get("architectures") or ())
    return "text2text-generation" if "Conditional" in architectures else "text-generation"
