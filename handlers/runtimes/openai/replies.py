"""Generated tokens in the shapes of OpenAI's completions and chat."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from ..generation import Token, text_of


class Reply:
    """Builds a reply. `starts` holds each choice's prefix: its prompt if echoed, or else ""."""

    def __init__(self, head: dict[str, Any], is_chat: bool, prompt_tokens: int) -> None:
        self.head, self.is_chat, self.prompt_tokens = head, is_chat, prompt_tokens

    def whole(self, starts: Sequence[str], made: Sequence[Sequence[Token]]) -> dict[str, Any]:
        choices = []
        for index, (start, tokens) in enumerate(zip(starts, made)):
            text = start + text_of(tokens)
            message = {"message": {"role": "assistant", "content": text}}
            choices.append(self.choice(index, message if self.is_chat else {"text": text}, tokens))
        return {**self.head, "choices": choices, "usage": self.usage(sum(map(len, made)))}

    def events(
        self, starts: Sequence[str], made: Sequence[Iterable[Token]], with_usage: bool
    ) -> Iterator[dict[str, Any]]:
        """Yield one event for each token, finishing each choice before starting the next."""
        head = {**self.head, "object": "chat.completion.chunk"} if self.is_chat else self.head
        count = 0
        for index, (start, tokens) in enumerate(zip(starts, made)):
            role, offset = {"role": "assistant"}, 0
            for token in tokens:
                text = start + token.added
                said = {"delta": {**role, "content": text}} if self.is_chat else {"text": text}
                yield {**head, "choices": [self.choice(index, said, [token], offset)]}
                role, start, offset, count = {}, "", offset + len(token.text), count + 1
        if with_usage:
            yield {**head, "choices": [], "usage": self.usage(count)}

    def choice(
        self, index: int, said: dict[str, Any], tokens: Sequence[Token], offset: int = 0
    ) -> dict[str, Any]:
        last = tokens[-1]
        logprobs = None if last.logprob is None else self.logprobs(tokens, offset)
        ending = last.finish and self.finish_reason(last)
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": ending}

    def finish_reason(self, last: Token) -> str:
        return "length" if last.finish == "length" else "stop"

    def logprobs(self, tokens: Sequence[Token], offset: int) -> dict[str, Any]:
        if self.is_chat:
            content = [{**_entry(t), "top_logprobs": list(map(_entry, t.top))} for t in tokens]
            return {"content": content}
        return {
            "tokens": [each.text for each in tokens],
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": list(map(_likeliest_by_text, tokens)),
            "text_offset": list(accumulate((len(t.text) for t in tokens[:-1]), initial=offset)),
        }

    def usage(self, made: int) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": made,
            "total_tokens": self.prompt_tokens + made,
        }


def _likeliest_by_text(token: Token) -> dict[str, float | None]:
    """Map the top tokens' texts to log probabilities.

    As in OpenAI's API, the chosen token is always included. It wins if two tokens have the same
    text.
    """
    found: dict[str, float | None] = {}
    for each in token.top:
        found.setdefault(each.text, each.logprob)
    return found | {token.text: token.logprob}


def _entry(token: Token) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}
