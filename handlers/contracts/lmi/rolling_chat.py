"""Chat under rolling batch, which LMI read with its own code until vLLM's took over in 0.32."""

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

_OWN_LENGTH = 30
# LMI's own code passed none of these on.
_ONLY_VLLMS = (
    "top_k", "min_p", "repetition_penalty", "logit_bias", "min_tokens", "stop_token_ids",
    "max_completion_tokens", "chat_template_kwargs", "add_generation_prompt",
    "continue_final_message", "skip_special_tokens", "truncate_prompt_tokens",
)  # fmt: skip


class _Reply(Reply):
    def whole(self, starts: Sequence[str], made: Sequence[Sequence[Token]]) -> dict[str, Any]:
        return super().whole(starts, [list(_uncut(tokens)) for tokens in made])

    def events(
        self, starts: Sequence[str], made: Sequence[Iterable[Token]], with_usage: bool
    ) -> Iterator[dict[str, Any]]:
        return super().events(starts, list(map(_uncut, made)), with_usage=False)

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
        is_vllms = backend == "vllm" and not found.is_before(32)
        super().__init__(engine, "", usual if is_vllms else {}, ends)
        self._is_vllms, self._found = is_vllms, found
        self._differs = bool(usual or engine.encode(""))
        if not is_vllms:
            self.usual_chat_tokens = _OWN_LENGTH

    def answer(self, body: Any, is_chat: bool) -> Any:
        given = {key for key, value in body.items() if value is not None}
        if self._found.release is None and (
            self._differs or "max_tokens" not in given or given & {*_ONLY_VLLMS}
        ):
            way_out = "" if self._differs else " Send max_tokens and only OpenAI's sampling keys."
            raise BadRequest(
                f"LMI's releases read this chat differently. Call /v1/chat/completions.{way_out} "
                f"{SET_IMAGE}"
            )
        if not self._is_vllms:
            body = {key: value for key, value in body.items() if key not in _ONLY_VLLMS}
            body["add_special_tokens"] = True  # It gave the backend text, which added them again.
            body["add_generation_prompt"] = not self._found.is_before(29)
        return super().answer({**body, "n": 1}, is_chat)  # Of several texts, LMI sent one.

    def length(self, prompt: list[int], asked: int | None) -> int:
        wanted = super().length(prompt, asked)
        return wanted if self._is_vllms else max(min(wanted, self.engine.room(prompt)), 1)

    def head(self, options: Options, is_chat: bool) -> dict[str, Any]:
        return {k: v for k, v in super().head(options, is_chat).items() if k != "model"}


def _uncut(tokens: Iterable[Token]) -> Iterator[Token]:
    return (replace(token, added=layouts.own_text(token)) for token in tokens)
