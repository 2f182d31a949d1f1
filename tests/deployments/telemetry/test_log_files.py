"""Reading a log a block at a time loses no line and repeats none."""

from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.deployments.telemetry import log_files

LINES = st.lists(st.text("ab é\r", max_size=7), max_size=30)


def to_the_end(path, start, last, has_ended=False):
    lines = []
    while True:
        excerpt = log_files.read(path, start, last, has_ended)
        lines, start = lines + excerpt.lines, excerpt.end
        if not excerpt.has_more:
            return lines, start


@given(LINES, st.integers(1, 40), LINES, st.data())
def test_the_last_lines_and_then_each_later_one_come_once(tmp_path_factory, old, last, new, data):
    path = tmp_path_factory.getbasetemp() / "followed.err"
    before, after = ("".join(f"{line}\n" for line in lines).encode() for lines in (old, new))
    cut = data.draw(st.integers(0, len(after)))
    with patch.object(log_files, "BLOCK", 16):
        path.write_bytes(before)
        found, start = to_the_end(path, None, last)
        for written in (after[:cut], after):
            path.write_bytes(before + written)
            lines, start = to_the_end(path, start, last)
            found += lines
    assert found == old[-last:] + new


def test_long_lines_last_words_and_a_rotated_file(tmp_path):
    path, long = tmp_path / "worker.err", "x" * (log_files.BLOCK + 5)
    path.write_bytes(b":job_id:01\n:actor_name:a\n%s\n\xff\nlast words" % long.encode())
    lines, end = to_the_end(path, None, 200)
    assert lines == [long[:-5], long[-5:], "\ufffd"]
    assert to_the_end(path, end, 200, has_ended=True)[0] == ["last words"]
    path.write_text("anew\n")
    assert to_the_end(path, end, 200)[0] == ["anew"]


LOG = """\
INFO t [m] Ready after 1 s.
ERROR t [m] {"event": "failed", "requestId": "id-1", "inferenceId": "caf\\u00e9"}
    Traceback
    ValueError
WARNING t [m] {"event": "slow", "requestId": "id-12"}
WARNING t [m] {"event": "failed", "requestId": "id-2"}
INFO t [m] The script printed id-1.
    ERROR in a caller's text
ERROR t [m] not whole yet"""


@pytest.mark.parametrize(
    ("request_id", "only_errors", "last", "numbers"),
    [
        ("id-1", False, 9, [1, 2, 3, 6, 7]),
        ("id-1", False, 1, [6, 7]),
        ("id-1", True, 9, [1, 2, 3]),
        ("café", False, 9, [1, 2, 3]),
        (None, True, 9, [1, 2, 3, 5]),
        (".*", False, 9, []),
    ],
)
def test_a_search_gives_whole_entries(tmp_path, request_id, only_errors, last, numbers):
    (path := tmp_path / "log").write_text(LOG)
    wanted = log_files.Filter(request_id, only_errors)
    found = log_files.search(path, None, last, wanted)
    assert found.lines == [LOG.splitlines()[each] for each in numbers]
    path.write_text(LOG + "\n")
    later = log_files.search(path, found.end, last, wanted).lines
    assert later == LOG.splitlines()[-1:] * (request_id is None)
