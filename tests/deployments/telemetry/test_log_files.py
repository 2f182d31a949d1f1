"""Reading a log a block at a time loses no line and repeats none."""

from unittest.mock import patch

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
