"""Turns tokens into text as they come, and finds stop strings in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

# Enough of the text's end for a tokenizer to tell whether the next token starts a word.
_CONTEXT_TOKENS = 8


class Decoder:
    """Decodes each token together with a few earlier ones, since its text depends on them."""

    def __init__(self, decode: Callable[[Sequence[int], bool], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._context, self._held = list(prompt[-_CONTEXT_TOKENS:]), []

    def add(self, token: int) -> str:
        """Holds a token back while its last character lacks some of its bytes."""
        self._held.append(token)
        text = self._text_of(self._held)
        if text.endswith("\ufffd"):
            return ""
        self._context, self._held = [*self._context, *self._held][-_CONTEXT_TOKENS:], []
        return text

    def peek(self, token: int) -> str:
        """The text that this token would have if it came next."""
        text = self._text_of([*self._held, token])
        return "" if text.endswith("\ufffd") else text

    def rest(self, is_last: bool) -> str:
        return self._text_of(self._held) if is_last and self._held else ""

    def _text_of(self, tokens: list[int]) -> str:
        # The context must start at a character, or some tokenizers spoil a whole run of bytes.
        for start in range(len(self._context)):
            before = self._decode(self._context[start:], False)
            if not before.startswith("\ufffd"):
                text = self._decode(self._context[start:] + tokens, False)
                if text.startswith(before):
                    return text[len(before) :]
                break
        return self._decode(tokens, False)


class Stops:
    def __init__(self, stops: Sequence[str], at_token_end: bool, keeps_stop: bool) -> None:
        self._stops, self._at_token_end, self._keeps_stop = stops, at_token_end, keeps_stop
        self._text, self._shown = "", 0
        self.found: str | None = None

    def add(self, news: str, is_last: bool, may_stop: bool = True) -> str:
        """Return the text to show now. Hold back what may start a stop string that will be cut."""
        self._text += news
        end = len(self._text)
        if may_stop and news and (found := self._find(len(news))):
            end, self.found = found
            end += len(self.found) if self._keeps_stop else 0
        elif not (is_last or self._keeps_stop):
            end = next((n for n in range(self._shown, end) if self._starts_a_stop(n)), end)
        shown, self._shown = self._text[self._shown : end], end
        return shown

    def _find(self, new: int) -> tuple[int, str] | None:
        """The earliest stop that ends within the last `new` characters."""
        reach = 1 if self._at_token_end else new
        places = [
            (self._text.find(stop, max(len(self._text) - reach - len(stop) + 1, 0)), stop)
            for stop in self._stops
            if stop
        ]
        return min((each for each in places if each[0] >= 0), default=None)

    def _starts_a_stop(self, at: int) -> bool:
        return any(stop.startswith(self._text[at:]) for stop in self._stops)
