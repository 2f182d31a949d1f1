"""Formats rolling batch's replies, which depend on the LMI release and `output_formatter`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...codecs import media
from ...errors import BadRequest
from ...interface import Response
from ...runtimes.generation import Token, streamed
from .openai import LINES, line
from .properties import Properties

TYPES = {"json": media.JSON, "jsonlines": LINES, "sse": "text/event-stream", "none": "text/plain"}


class Layout:
    """Formats the reply to one request."""

    keeps_special_tokens = False
    prefill: Sequence[Token] | None = None

    def __init__(
        self,
        found: Properties,
        backend: str,
        prompt: str,
        parameters: dict[str, Any],
        streams: bool,
    ) -> None:
        self._is_before, self._backend, self._prompt = found.is_before, backend, prompt
        is_old, asked = found.is_before(27), found.option("output_formatter")
        self._wraps_in_list = found.is_on("tgi_compat") and not is_old
        self._uses_tgi_format = self._wraps_in_list and not found.is_before(28)
        if not is_old:  # Before 0.27, only the model's option could turn streaming on.
            default = "json" if not streams else "sse" if self._uses_tgi_format else "jsonlines"
            asked = parameters.get("output_formatter") or asked or default
        self._format = asked or "json"
        if not isinstance(self._format, str) or self._format not in TYPES:
            raise BadRequest(f"output_formatter must be one of {', '.join(TYPES)}.")
        self._start = prompt if parameters.get("return_full_text") and not is_old else ""
        self._has_top = bool(parameters.get("top_n_tokens")) and not found.is_before(29)
        wants_details = parameters.get("details", self._uses_tgi_format)
        self.has_details = bool(wants_details) and not found.is_before(26)
        self.shows_tokens = self.has_details or self._format != "json"

    def response(self, tokens: Iterator[Token]) -> Response:
        if self._format != "json":
            return streamed(self._chunks(tokens), TYPES[self._format])
        generated = list(tokens)
        details = {"details": self._details(generated, True)} if self.has_details else {}
        return self._json_response({"generated_text": self._text(generated), **details})

    def best_of(self, texts: list[list[Token]]) -> Response:
        """Reply with the most likely sequence, and list the others in its details."""
        if self._format != "json":
            raise BadRequest("A stream has one text. Leave out `n` and `best_of`.")
        best, *others = sorted(
            texts, key=lambda generated: -sum(each.logprob or 0 for each in generated)
        )
        listed = [
            {**self._details(generated, True), "generated_text": self._text(generated)}
            for generated in others
        ]
        for each in listed:
            each.pop("inputs", None)
        details = {**self._details(best, True), "best_of_sequences": listed}
        return self._json_response({"generated_text": self._text(best), "details": details})

    def _json_response(self, reply: dict[str, Any]) -> Response:
        return Response(line([reply] if self._wraps_in_list else reply, ""), media.JSON)

    def _chunks(self, tokens: Iterable[Token]) -> Iterator[bytes]:
        generated = []
        for token in tokens:
            generated.append(token)
            event: dict[str, Any] = {"token": self._token_json(token, self._own_text(token))}
            if token.finish:
                event["generated_text"] = self._text(generated)
                event.update(
                    {"details": self._details(generated, False)} if self.has_details else {}
                )
            if self._format == "none":
                yield self._own_text(token).encode()
            elif self._is_before(26):
                yield line({"outputs": [self._own_text(token)]})
            else:
                yield b"data: " + line(event, "\n\n") if self._format == "sse" else line(event)

    def _details(self, generated: Sequence[Token], with_tokens: bool) -> dict[str, Any]:
        is_named = (
            generated[-1].finish == "stop" and self._is_before(27) and self._backend == "lmi-dist"
        )
        details: dict[str, Any] = {
            "finish_reason": "stop_sequence" if is_named else finish_reason(generated[-1])
        }
        if not self._is_before(27):
            details.update(generated_tokens=len(generated), inputs=self._prompt)
        if with_tokens:
            details["tokens"] = [self._token_json(each, self._own_text(each)) for each in generated]
        if self.prefill is not None and not self._is_before(28):
            details["prefill"] = [self._token_json(each, each.text) for each in self.prefill]
        if self._has_top:
            details["top_tokens"] = [list(self._top_tokens(each)) for each in generated]
        return details

    def _top_tokens(self, token: Token) -> Iterator[dict[str, Any]]:
        """Yield the top tokens as vLLM does: the chosen token first, even if it is unlikely."""
        yield self._token_json(token, self._own_text(token))
        yield from (self._token_json(each, each.text) for each in token.top if each.id != token.id)

    def _token_json(self, token: Token, text: str) -> dict[str, Any]:
        name = "logprob" if self._uses_tgi_format else "log_prob"
        fields = {"id": token.id, "text": text, name: token.logprob}
        if not self._is_before(28):
            return fields
        fields["id"] = token.id if self._is_before(27) else [token.id]
        return {key: value for key, value in fields.items() if value}

    def _text(self, generated: Sequence[Token]) -> str:
        return self._start + "".join(map(self._own_text, generated))

    def _own_text(self, token: Token) -> str:
        if self._backend == "vllm" and self._is_before(29):
            return token.added
        return own_text(token, self.keeps_special_tokens)


def own_text(token: Token, keeps_special_tokens: bool = False) -> str:
    """Return a token's full text.

    LMI joins whole tokens, so a stop sequence stays in the output, with the rest of its last token.
    """
    return "" if token.special and not keeps_special_tokens else token.text


def finish_reason(last: Token) -> str:
    return "length" if last.finish == "length" else "eos_token"
