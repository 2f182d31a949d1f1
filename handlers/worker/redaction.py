"""Redacts errors for the log, since an error's message often quotes the request's body."""

from __future__ import annotations

import json
import re
import traceback
from collections.abc import Iterator
from urllib.parse import unquote_plus

from .. import secrets
from ..errors import text_of
from ..interface import Request
from . import in_flight

# An escape such as \n is no part of a word, and one such as \xc3 stands for a letter.
_TOKEN = re.compile(r"\\[nrt]|(?:\\(?:x[0-9a-f]{2}|u[0-9a-f]{4})|\w|[.@+-](?=\w))+")
# Numbers and bytes are not printed as they were sent, so they are masked without a search.
_DATA = re.compile(r"\d\.\d{3}|\\[xu]")
_QUOTED = re.compile(r"""(?<!\w)b?('[^']*'?|"[^"]*"?)""")
_SHORTEST_WORD = 3
# A word this long is hidden also as a part of another, since a message may cut a value short.
_LONG_WORD = 6
_LONGEST_MESSAGE = 1000
# How many bytes of all bodies together are searched. The reply and other requests wait for this.
_SEARCHED = 1 << 18
_CHAIN = "\nThat led to:\n\n"


def without_bodies(text: str, error: BaseException, *ended: Request) -> str:
    """Mask each word that occurs in a request in flight, unless it is a literal in the code.

    Only the string literals of the functions that raised the error and its causes are exempt.
    """
    text = secrets.hidden(text)[:_LONGEST_MESSAGE]
    # A batch's error may quote any of its requests.
    requests = [*in_flight.requests.copy().values(), *ended]
    share = _SEARCHED // max(len(requests), 1)
    sent = " ".join(f"{e.body[:share].decode(errors='replace')} {e.query}" for e in requests)
    sent += unquote_plus(sent) if "%" in sent else ""
    # The message may quote a part of a body that was not searched.
    if any(len(each.body) > share for each in requests):
        sent += " ".join(["", *_QUOTED.findall(text), *re.findall(r"\S*(?:\d{5}|@)\S*", text)])
    own = set(_TOKEN.findall(" ".join(_constants(error))))
    words = {each for each in _TOKEN.findall(text) if len(each) >= _SHORTEST_WORD} - own
    hidden = {each for each in words if _DATA.search(each) or _is_in(each, sent)}
    return _TOKEN.sub(lambda found: "***" if found[0] in hidden else found[0], text)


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


def _is_in(word: str, sent: str) -> bool:
    for form in {word, json.dumps(word)[1:-1]}:
        # The word comes first in the pattern, which lets the search skip ahead.
        pattern = own = re.escape(form)
        if len(word) < _LONG_WORD:
            pattern += rf"(?![A-Za-z0-9])(?:(?<![A-Za-z0-9]{own})|(?<=\\[nrt]{own}))"
        if form in sent and re.search(pattern, sent):
            return True
    return False
