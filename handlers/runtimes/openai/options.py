"""A request's options. An option that is never read is refused, unless its value has no effect."""

from __future__ import annotations

from typing import Any

from ...errors import BadRequest

# Values that have no effect, and so are accepted for options that are not supported.
_IDLE: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none",),
    "tools": ([],),
}
_LABELS = ("user", "safety_identifier", "prompt_cache_key", "metadata")  # They change no answer.


class Options:
    def __init__(self, given: Any) -> None:
        if not isinstance(given, dict):
            raise BadRequest("The body must be a JSON object.")
        self._unread = {key: value for key, value in given.items() if value is not None}
        self.model = self.take("model")

    def take(self, name: str, usual: Any = None) -> Any:
        return self._unread.pop(name, usual)

    def drop(self, name: str, idle: Any) -> None:
        if self._unread.get(name) is idle:
            del self._unread[name]

    def flag(self, name: str) -> bool:
        if not isinstance(value := self.take(name, False), bool):
            raise BadRequest(f"{name} must be true or false.")
        return value

    def number(self, name: str, usual: Any, least: float, most: float, whole: bool = False) -> Any:
        if name not in self._unread:
            return usual
        value = self.take(name)
        if type(value) not in ((int,) if whole else (int, float)) or not least <= value <= most:
            kind = "whole number" if whole else "number"
            raise BadRequest(f"{name} must be a {kind} from {least:g} to {most:g}.")
        return value

    def refuse_the_rest(self) -> None:
        for name, value in self._unread.items():
            if not (name in _LABELS or value in _IDLE.get(name, ())):
                raise BadRequest(f"This model cannot honour {name[:200]!r}. Leave it out.")


def token_lists(value: Any, name: str, tokenize: Any, most: int) -> list[list[int]]:
    """The token ids of a text, or of each in a list."""
    items = value if value and isinstance(value, list) else [value]
    if any(isinstance(item, int) or (item and isinstance(item, list)) for item in items):
        raise BadRequest(
            f"{name} holds token ids, which may be another tokenizer's and would then give a wrong "
            "answer. Send text. With LangChain's OpenAIEmbeddings, set "
            "check_embedding_ctx_length=False."
        )
    if len(items) > most:
        raise BadRequest(f"{name} may hold up to {most} items.")
    found: list[Any] = [item and isinstance(item, str) and tokenize(item) for item in items]
    if not all(found):
        raise BadRequest(f"{name} must be a text or a list of texts, and none may be empty.")
    return found
