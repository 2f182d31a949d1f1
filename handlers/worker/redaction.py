"""An error as a log may have it. Its message often quotes the body that caused it."""

from __future__ import annotations

import json
import re
import traceback
from collections.abc import Iterator, Sequence

from .. import secrets
from ..errors import text_of
from ..interface import Request
from . import in_flight

_WORD = re.compile(r"\w[\w.@+-]+\w")
# A word this long is hidden also as a part of another, since a message may cut a value short.
_LONG_WORD = 6
_LONGEST_MESSAGE = 1000
_CHAIN = "\nThat led to:\n\n"


def without_bodies(text: str, error: BaseException, *ended: Request) -> str:
    """Hides each word that a request in flight has, unless the code that raised has it too."""
    text = secrets.hidden(text)[:_LONGEST_MESSAGE]
    written = " ".join(_constants(error))
    # A batch's error may quote any of its requests.
    requests = [*in_flight.requests.copy().values(), *ended]
    bodies = [part for each in requests for part in (each.body, each.query.encode()) if part]
    own = set(_WORD.findall(written))
    quoted = {word for word in set(_WORD.findall(text)) - own if _is_in(word, bodies)}
    return _WORD.sub(lambda found: "***" if found[0] in quoted else found[0], text)


def traceback_of(error: BaseException, *ended: Request) -> str:
    return _CHAIN.join(
        "Traceback (most recent call last):\n"
        + "".join(traceback.format_tb(each.__traceback__))
        + f"{type(each).__name__}: {without_bodies(text_of(each), each, *ended)}\n"
        for each in reversed(_with_causes(error))
    ).rstrip()


def _with_causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while True:
        last = chain[-1]
        cause = last.__cause__ or (None if last.__suppress_context__ else last.__context__)
        if cause is None or any(cause is each for each in chain):
            return chain
        chain.append(cause)


def _constants(error: BaseException) -> Iterator[str]:
    for each in _with_causes(error):
        for frame, _ in list(traceback.walk_tb(each.__traceback__))[-1:]:
            yield type(each).__name__
            yield from (value for value in frame.f_code.co_consts if isinstance(value, str))


def _is_in(word: str, bodies: Sequence[bytes]) -> bool:
    for form in {word.encode(errors="replace"), json.dumps(word)[1:-1].encode()}:
        # The word comes first in the pattern, which lets the search skip ahead.
        pattern = re.escape(form)
        if len(word) < _LONG_WORD:
            pattern += rb"(?![A-Za-z0-9])(?<![A-Za-z0-9]" + pattern + rb")"
        if any(re.search(pattern, body) for body in bodies):
            return True
    return False
