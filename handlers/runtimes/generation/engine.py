"""The interface between a contract and a generation engine: requests in, tokens out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from ...batching.scheduler import map_batched
from ...errors import BadRequest, summary
from .text import Decoder, Stops

_UNKNOWN_CONTEXT = 2048
_CONTEXT_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"


@dataclass(frozen=True)
class GenerationRequest:
    """One text. The model's generation_config applies too, except for its sampling and beams."""

    prompt: Sequence[int]
    max_new_tokens: int
    temperature: float = 0  # 0 is greedy, and the next five then have no bearing
    top_k: int | None = None
    top_p: float = 1
    min_p: float = 0
    typical_p: float = 1
    seed: int | None = None
    repetition_penalty: float | None = None  # None leaves the model's own
    frequency_penalty: float = 0  # as OpenAI's: these two count only the new tokens
    presence_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_new_tokens: int = 0
    ignore_eos: bool = False
    stop_ids: Sequence[int] = ()  # end the text, and stay in it only with `keeps_stop`
    stops: Sequence[str] = ()
    stops_at_token_end: bool = False  # if false, a stop counts anywhere in the text
    keeps_stop: bool = False  # whether the stop that was found stays in the text
    keeps_special_tokens: bool = False  # in `Token.added`
    logprobs: bool = False
    top_n: int = 0  # how many of the likeliest tokens each step reports


@dataclass
class Token:
    id: int
    # The token's text, even for a special token; empty while a character is incomplete.
    text: str = ""
    logprob: float | None = None
    special: bool = False
    top: Sequence[Token] = ()  # the likeliest first
    # The text to append to the output, held back while it may be the start of a stop string.
    added: str = ""
    finish: str | None = None  # on the last token: "length", "eos" or "stop"
    stop: str | None = None  # the string that was found


def text_of(tokens: Iterable[Token]) -> str:
    return "".join(token.added for token in tokens)


class Engine(ABC):
    """Generates text. A request pauses between tokens, and others then run on the same thread.

    If the caller has disconnected, the pause raises `GreenletExit`, which frees the text's slot.
    """

    batching: str

    def __init__(
        self, tokenizer: Any, config: Any, generation_config: Any, max_total_tokens: int | None
    ) -> None:
        self.tokenizer, self.config, self.generation_config = tokenizer, config, generation_config
        self.is_encoder_decoder = bool(config.is_encoder_decoder)
        own = config.get_text_config() if hasattr(config, "get_text_config") else config
        positions = next(filter(None, (getattr(own, key, None) for key in _CONTEXT_KEYS)), None)
        if hasattr(own, "relative_attention_num_buckets"):
            positions = None  # T5 has no table of positions, so it reads a text of any length.
        limits = [each for each in (positions, max_total_tokens) if each]
        self.max_total_tokens: int = min(limits, default=_UNKNOWN_CONTEXT)
        self.vocab_size: int = getattr(own, "vocab_size", None) or len(tokenizer)
        ends = generation_config.eos_token_id
        self.eos_ids: list[int] = [ends] if isinstance(ends, int) else list(ends or ())
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._special_ids = {*tokenizer.all_special_ids, *(n for n in added if added[n].special)}

    def room(self, prompt: Sequence[int]) -> int:
        """How many new tokens fit after this prompt. It is below 1 if the prompt is too long."""
        if self.is_encoder_decoder and len(prompt) <= self.max_total_tokens:
            return self.max_total_tokens - 1
        return self.max_total_tokens - len(prompt)

    def generate(self, request: GenerationRequest) -> Generator[Token, None, None]:
        """Validate the request now, and return its tokens. Closing the generator frees its slot."""
        self._check(request)
        return self._with_text(request)

    def generate_all(self, requests: Sequence[GenerationRequest]) -> list[list[Token]]:
        """Several whole texts, which are generated together."""
        return map_batched(list, [self.generate(each) for each in requests])

    def prefill(self, prompt: Sequence[int]) -> list[Token]:
        """Return the prompt's tokens with their log probabilities. The first token has none."""
        self._check_ids(prompt)
        scores = [None] * len(prompt) if self.is_encoder_decoder else self._score(prompt)
        return [self._lone(Token(each, logprob=score)) for each, score in zip(prompt, scores)]

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        return self.encode(self.chat_text(messages, **variables), add_special_tokens=False)

    def chat_text(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The messages through the tokenizer's template, which also gets `variables`."""
        if not getattr(self.tokenizer, "chat_template", None):
            raise BadRequest("This model has no chat template. Use /v1/completions.")
        options = {"add_generation_prompt": True, **variables, "tokenize": False}
        try:
            return self.tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # A template raises for what it does not take, such as a role.
            raise BadRequest(
                f"The chat template refuses these messages: {summary(error)}"
            ) from None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRequest("The text holds half of a surrogate pair.") from None
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.tokenizer.decode(
            list(ids), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    @abstractmethod
    def describe(self) -> dict[str, Any]: ...

    def host(self, serve: Callable[[], None]) -> None:
        serve()

    def close(self) -> None:  # noqa: B027
        """Stops any background work."""

    @abstractmethod
    def _tokens(self, request: GenerationRequest) -> Generator[Token, None, None]:
        """Yield tokens with only ids and log probabilities. The caller decides when to stop."""

    @abstractmethod
    def _score(self, prompt: Sequence[int]) -> Sequence[float | None]: ...

    def _ends(self, request: GenerationRequest) -> list[int]:
        return sorted({*(() if request.ignore_eos else self.eos_ids), *request.stop_ids})

    def _check(self, request: GenerationRequest) -> None:
        self._check_ids([*request.prompt, *request.logit_bias, *request.stop_ids])
        if not request.prompt:
            raise BadRequest("The prompt has no tokens.")
        if not 1 <= request.max_new_tokens <= self.room(request.prompt):
            raise BadRequest(
                f"The model's context is {self.max_total_tokens} tokens. The prompt has "
                f"{len(request.prompt)}, and {request.max_new_tokens} more are asked for. Shorten "
                "it, or ask for fewer."
            )

    def _check_ids(self, ids: Sequence[int]) -> None:
        # On a GPU, an index out of range would end the worker for every caller.
        if unknown := [each for each in ids if not 0 <= each < self.vocab_size]:
            raise BadRequest(f"The model has no token {unknown[0]}. It has {self.vocab_size}.")

    def _with_text(self, request: GenerationRequest) -> Generator[Token, None, None]:
        hidden = () if request.keeps_special_tokens else self._special_ids
        before = () if self.is_encoder_decoder else request.prompt
        decoder = Decoder(self.decode, [each for each in before if each not in hidden])
        stops = Stops(request.stops, request.stops_at_token_end, request.keeps_stop)
        ends = self._ends(request)
        with closing(self._tokens(request)) as tokens:
            for count, token in enumerate(tokens, 1):
                is_last = token.id in ends or count == request.max_new_tokens
                for each in token.top:
                    each.text, each.special = decoder.peek(each.id), each.id in self._special_ids
                if token.id in hidden:
                    self._lone(token)
                else:
                    token.text, token.special = decoder.add(token.id), token.id in self._special_ids
                # A special token that is left out of the text may itself be a stop.
                if token.id in hidden and token.text in request.stops:
                    is_last, token.stop = True, token.text
                is_cut = token.id in request.stop_ids and not request.keeps_stop
                text = ("" if is_cut or token.id in hidden else token.text) + decoder.rest(is_last)
                token.added = stops.add(text, is_last, may_stop=count >= request.min_new_tokens)
                token.stop = stops.found or token.stop
                if is_last or token.stop:
                    token.finish = "eos" if token.id in ends else "stop" if token.stop else "length"
                    tokens.close()  # Free the slot before the caller takes the last token.
                yield token

    def _lone(self, token: Token) -> Token:
        token.text, token.special = self.decode([token.id], False), token.id in self._special_ids
        return token
