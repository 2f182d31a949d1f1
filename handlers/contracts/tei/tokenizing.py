"""Tokenizes as TEI does: with tokenizer.json, no padding, and the model's maximum length."""

from __future__ import annotations

from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from ....configs import LoadError
from . import errors
from .bodies import Input
from .settings import Settings

# An input with more characters per allowed token is refused or cut before it is tokenized.
_MAX_CHARACTERS_PER_TOKEN = 250


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]


class Options(NamedTuple):
    prompt: str | None
    truncates: bool = False
    keeps_end: bool = False  # truncation removes the start


class Tokenizer:
    def __init__(self, folder: Path, settings: Settings) -> None:
        import tokenizers

        self._release, self._max_tokens = settings.release, settings.max_tokens
        content = (folder / "tokenizer.json").read_text("utf-8-sig")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(content)
        except Exception as error:  # The library raises no narrower type.
            raise LoadError(f"tokenizer.json cannot be read: {error}. Save it again.") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def encode(self, item: Input, options: Options) -> Tokens:
        encoding, _ = self._tokenize(item, options, True)
        ids, types, count = encoding.ids, encoding.type_ids, len(encoding)
        if not count:
            raise errors.empty(self._release, "inputs")
        if count <= self._max_tokens:
            return Tokens(ids, types)
        if not options.truncates:
            raise self._too_long(self._max_tokens, "tokens", count)
        kept = truncated(encoding.sequence_ids, self._max_tokens, options.keeps_end)
        return Tokens([ids[place] for place in kept], [types[place] for place in kept])

    def pieces(self, text: str, prompt: str | None, adds_special: bool) -> list[dict[str, Any]]:
        """Return each token with its offsets in the text, which TEI counts in bytes."""
        encoding, whole = self._tokenize(text, Options(prompt), adds_special)
        places = [0, *accumulate(len(character.encode()) for character in whole)]
        return [
            {
                "id": number,
                "text": token if is_special else whole[start:stop],
                "special": bool(is_special),
                "start": None if is_special else places[start],
                "stop": None if is_special else places[stop],
            }
            for number, token, is_special, (start, stop) in zip(
                encoding.ids, encoding.tokens, encoding.special_tokens_mask, encoding.offsets
            )
        ]

    def decode(self, ids: list[int], skips_special: bool) -> str:
        if not ids:
            raise errors.empty(self._release, "input_ids")
        return self._tokenizer.decode(ids, skips_special)

    def _tokenize(self, item: Input, options: Options, adds_special: bool) -> tuple[Any, str]:
        """The encoding, and the first text as it was tokenized."""
        parts: list[Any] = list(item) if isinstance(item, tuple) else [item]
        size, limit = sum(map(len, parts)), self._max_tokens * _MAX_CHARACTERS_PER_TOKEN
        if not size:
            raise errors.empty(self._release, "inputs")
        if size > limit and not options.truncates:
            raise self._too_long(limit, "characters", size)
        if isinstance(item, list):  # TEI decodes token ids to text, and tokenizes that text again.
            adds_special = options.prompt is not None
            parts = [self._tokenizer.decode(item, adds_special)]
        elif size > limit:
            parts = [self._cut(part, limit // len(parts), options.keeps_end) for part in parts]
        if options.prompt is not None:
            if len(parts) > 1:
                raise errors.invalid(self._release, "`prompt_name` cannot be set with dual inputs")
            parts = [options.prompt + parts[0]]
        return self._tokenizer.encode(*parts, add_special_tokens=adds_special), parts[0]

    def _cut(self, text: str, limit: int, keeps_end: bool) -> str:
        """Shorten an oversized text before it is tokenized.

        From 1.5.1, TEI keeps the first `limit` bytes whatever the truncation direction, unless that
        would split a character.
        """
        raw = text.encode()
        if self._release.since(1, 5, 1) and len(raw) > limit and raw[limit] & 0xC0 != 0x80:
            return raw[:limit].decode()
        return text[-limit:] if keeps_end else text[:limit]

    def _too_long(self, limit: int, unit: str, given: int) -> errors.Refusal:
        message = f"`inputs` must have less than {limit} {unit}. Given: {given}"
        if not self._release.version:
            message += '. To cut it, send "truncate": true, or set AUTO_TRUNCATE or `image`.'
        return errors.invalid(self._release, message)


def truncated(sequence_ids: list[int | None], most: int, keeps_end: bool) -> list[int]:
    """Return the positions of the tokens that longest-first truncation keeps.

    `sequence_ids` gives each token's text, 0 or 1, or None for a token that the tokenizer added.
    The tokenizer's own truncation is not used because it also builds every pairing of the two
    texts' overflowing pieces, which takes gigabytes for two long texts.
    """
    first, second, added = (
        [place for place, sequence_id in enumerate(sequence_ids) if sequence_id == wanted]
        for wanted in (0, 1, None)
    )
    room = max(most - len(added), 0)
    shorter, longer = sorted((first, second), key=len)
    count = min(len(shorter), room // 2)
    for places, kept in ((shorter, count), (longer, room - count)):
        added += places[len(places) - kept :] if keeps_end else places[:kept]
    return sorted(added)
