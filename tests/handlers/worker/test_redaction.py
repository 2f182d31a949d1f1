"""An error's message, as the log has it, in each way that Python and NumPy quote a body."""

import pytest
from rehost.handlers import Request
from rehost.handlers.worker import redaction

ROWS = "bob,1\nalice@example.com\t4111111111111111\nMüller,0.636961687321"
LARGE = b"0," * 200_000 + b"Smith,4111111111111111"


@pytest.mark.parametrize(
    ("body", "message", "logged"),
    [
        (ROWS.encode(), repr(ROWS), r"'***,1\n***\t***\n***,***'"),
        (ROWS.encode(), repr(ROWS.encode()), r"b'***,1\n***\t***\n***,***'"),
        (ROWS.encode(), "got array=[0.63696169] of 30 rows", "got array=[***] of 30 rows"),
        (b'{"to": "M\\u00fcller\\nbob"}', "Müller and bob are not", "*** and *** are not"),
        (b"mail=alice%40example.com", "no alice@example.com.", "no ***."),
        (b"notes on another", "not an other", "not an other"),
        (b"supercalifragilistic", "bad: supercali...", "bad: ***..."),
        (LARGE, "can't read 'Smith' or 4111111111111111", "can't read '***' or ***"),
        (LARGE, "CUDA out of memory", "CUDA out of memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_words_of_a_body_are_hidden_and_the_rest_stays(body, message, logged):
    assert redaction.without_bodies(message, ValueError(), Request(body)) == logged
