"""Chat under rolling batch. LMI parsed chats itself until 0.32, and uses vLLM's parser since."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...errors import BadRequest
from ...runtimes.generation import Engine, Token
from ...runtimes.openai.options import Options
from ...runtimes.openai.replies import Reply
from . import layouts
from .openai import VllmLines
from .properties import SET_IMAGE, Properties

_LMI_DEFAULT_MAX_TOKENS = 30
# LMI's own chat parser dropped these keys.
_VLLM_ONLY_KEYS = (
    "top_k", "min_p", "repetition_penalty", "logit_bias", "min_tokens", "stop_token_ids",
    "max_completion_tokens", "chat_template_kwargs", "add_generation_prompt",
    "continue_final_message", "skip_special_tokens", "truncate_prompt_tokens",
)  # fmt: skip


class _Reply(Reply):
    def whole(self, starts: Sequence[str], made: Sequence[Sequence[Token]]) -> dict[str, Any]:
        return super().whole(starts, [list(_with_whole_tokens(tokens)) for tokens in made])

    def events(
        self, starts: Sequence[str], made: Sequence[Iterable[Token]], with_usage: bool
    ) -> Iterator[dict[str, Any]]:
        return super().events(starts, list(map(_with_whole_tokens, made)), with_usage=False)

    def finish_reason(self, last: Token) -> str:
        return layouts.finish_reason(last)


class RollingChat(VllmLines):
    reply_class = _Reply

    def __init__(
        self,
        engine: Engine,
        usual: Mapping[str, Any],
        ends: set[int],
        found: Properties,
        backend: str,
    ) -> None:
        uses_vllm_parser = backend == "vllm" and not found.is_before(32)
        super().__init__(engine, "", usual if uses_vllm_parser else {}, ends)
        self._uses_vllm_parser, self._found = uses_vllm_parser, found
        self._releases_differ = bool(usual or engine.encode(""))
        if not uses_vllm_parser:
            self.usual_chat_tokens = _LMI_DEFAULT_MAX_TOKENS

    def answer(self, body: Any, is_chat: bool) -> Any:
        given = {key for key, value in body.items() if value is not None}
        if self._found.release is None and (
            self._releases_differ or "max_tokens" not in given or given & {*_VLLM_ONLY_KEYS}
        ):
            advice = (
                "" if self._releases_differ else " Send max_tokens and only OpenAI's sampling keys."
            )
            raise BadRequest(
                f"LMI's releases read this chat differently. Call /v1/chat/completions.{advice} "
                f"{SET_IMAGE}"
            )
        if not self._uses_vllm_parser:
            body = {key: value for key, value in body.items() if key not in _VLLM_ONLY_KEYS}
            # LMI passed the rendered chat as text, so the backend added the special tokens again.
            body["add_special_tokens"] = True
            body["add_generation_prompt"] = not self._found.is_before(29)
        return super().answer({**body, "n": 1}, is_chat)  # LMI returned only one sequence.

    def length(self, prompt: list[int], asked: int | None) -> int:
        wanted = super().length(prompt, asked)
        return wanted if self._uses_vllm_parser else max(min(wanted, self.engine.room(prompt)), 1)

    def head(self, options: Options, is_chat: bool) -> dict[str, Any]:
        return {k: v for k, v in super().head(options, is_chat).items() if k != "model"}


def _with_whole_tokens(tokens: Iterable[Token]) -> Iterator[Token]:
    return (replace(token, added=layouts.own_text(token)) for token in tokens)
