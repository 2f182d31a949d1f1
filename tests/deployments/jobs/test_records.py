"""Cutting files into pieces, and filters and joins."""

import gzip
import io
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.configs import ConfigError
from rehost.configs.transform import Transform, from_request
from rehost.deployments.jobs.transform import records
from rehost.deployments.jobs.transform.columns import Layout
from rehost.deployments.jobs.transform.paths import JsonPath
from rehost.deployments.jobs.transform.processing import Processing
from rehost.handlers import Response
from support import CSV, JSON

FRAMES = {
    "Line": lambda data: data + b"\n",
    "RecordIO": lambda data: (
        struct.pack("<II", 0xCED7230A, len(data)) + data + bytes(-len(data) % 4)
    ),
    "TFRecord": lambda data: struct.pack("<QI", len(data), 0) + data + bytes(4),
}


@given(
    st.sampled_from(list(FRAMES)),
    st.lists(st.text("ab,é", min_size=1, max_size=9).map(str.encode), max_size=30),
    st.integers(1, 80),
    st.integers(1, 9),
)
def test_pieces_are_as_full_as_fits_and_lose_nothing(kind, payloads, size, block):
    framed = list(map(FRAMES[kind], payloads))
    expected = []
    for each in framed:
        if expected and len(expected[-1]) + len(each) <= size:
            expected[-1] += each
        else:
            expected.append(each)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_BLOCK", block + 8)
        pieces = list(records.pieces(io.BytesIO(b"".join(framed)), kind, size, max(size, 40)))
    assert pieces == expected
    assert [r.payload for piece in pieces for r in records.split(piece, kind)[0]] == payloads


@pytest.mark.parametrize(
    "content",
    [b"a\nb", b"\xef\xbb\xbfa\r\nb\r\n", b"a\rb\r", b"a\r\rb", b"a\r\r\nb", b"\na\n \nb\n\n\n"],
)
def test_a_file_as_people_save_it(content):
    pieces = records.pieces(io.BytesIO(content), "Line", 3, 99)
    assert [each.framed for piece in pieces for each in records.split(piece, "Line")[0]] == [
        b"a\n",
        b"b\n",
    ]


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("Line", "a\n".encode("utf-16"), "UTF-16"),
        ("Line", gzip.compress(b"a\n"), "--compression-type Gzip"),
        ("Line", "a\n".encode("utf-16-be"), "UTF-16"),
        ("Line", b"a\rb", "CR may end a line or be part of one"),
        ("Line", b"a\n" + b"b" * 50 + b"\nc\n", "larger than --max-payload-mb"),
        ("None", b"a" * 41, "--split-type"),
        ("RecordIO", b"not a record", "no RecordIO"),
        ("TFRecord", FRAMES["TFRecord"](b"abc")[:-1], "ends in the middle"),
    ],
)
def test_what_cannot_be_cut(kind, content, message):
    with pytest.raises(records.BadRecord, match=message):
        list(records.pieces(io.BytesIO(content), kind, 40, 40))


def test_a_lone_cr_inside_a_line_is_part_of_it():
    options = {"input_filter": "$[1:]", "join_source": "Input"}
    assert processed(b"1,a\rb\r\n2,c\n", b"A\rB\r\nC", **options) == (
        b"a\rb\nc\n",
        b"1,a\rb,A\rB\n2,c,C\n",
    )


def test_cr_ends_lines_past_the_first_block(monkeypatch):
    monkeypatch.setattr(records, "_BLOCK", 8)
    pieces = records.pieces(io.BytesIO(b"abc\r" * 50), "Line", 8, 8)
    assert list(pieces) == [b"abc\nabc\n"] * 25


def test_a_quote_that_stays_open():
    lines = [b'5" disk,"a ""b"", c",', b'"",x', b'1,"two ""']
    assert list(map(Layout().ends_in_quotes, lines)) == [False, False, True]
    assert Layout(";").ends_in_quotes(b'1;"two')


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("$", {"a": 1}, {"a": 1}),
        ("$[1:]", [0, 1, 2], [1, 2]),
        ("$[1:2]", [0, 1, 2, 3], [1, 2]),
        ("$[:-2]", [0, 1, 2], [0, 1]),
        ("$[0, -1]", [0, 1, 2], [0, 2]),
        ("$[0,2:]", [0, 1, 2, 3], [0, 2, 3]),
        ("$.a[0]", {"a": [[1]]}, [1]),
        ("$['id','a,]b']", {"a,]b": 2, "x": 0, "id": 1}, {"id": 1, "a,]b": 2}),
        ("$.a[*].b", {"a": [{"b": 1}, {"b": 2}]}, [1, 2]),
        ("$.*", {"a": 1}, [1]),
    ],
)
def test_paths(path, value, expected):
    assert JsonPath(path)(value) == expected


@pytest.mark.parametrize(
    "path", ["", "a", "$..a", "$[?(@.a)]", "$[::2]", "$[0,'a']", "$[", "$[]", "$[ ]"]
)
def test_other_paths_are_refused(path):
    with pytest.raises(ConfigError, match="is no filter"):
        JsonPath(path)


def processed(content, reply, kind=CSV, **options):
    job = Transform(input="i", output="o", split_type="Line", content_type=kind, **options)
    processing, (found, _) = Processing(job), records.split(content, "Line")
    layout = Layout.of(content, job)
    return processing.body(found, layout), processing.output(found, layout, Response(reply, kind))


USUAL = {"input_filter": "$[1:]", "join_source": "Input", "output_filter": "$[0,-1]"}
CELLS = st.sampled_from(["1", "-2.5", "3e-2", "1250.5", '"7"', '"a,b"', '"a;b"', "nan"])


@given(
    st.integers(1, 4).flatmap(
        lambda n: st.lists(st.lists(CELLS, min_size=n, max_size=n), min_size=1, max_size=5)
    ),
    st.sampled_from(";\t|"),
    st.sampled_from(["a1", "7", '"Smith, J"']),
)
def test_another_separator_reads_as_commas(rows, separator, first):
    def saved(between):
        return "".join(between.join([first, *row]) + "\n" for row in rows).encode()

    reply = b"0.5\n" * len(rows)
    assert processed(saved(separator), reply, **USUAL) == processed(saved(","), reply, **USUAL)


def test_a_join_alone_sends_the_line_as_it_is():
    assert processed(b"1\t2\n", b"0.5", join_source="Input") == (b"1\t2\n", b"1,2,0.5\n")
    assert processed(b"yes; no\n", b"0.5", join_source="Input")[1] == b"yes; no,0.5\n"


@pytest.mark.parametrize(
    "content",
    [
        b"7,hello; world\n8,a; b\n",
        b"7,Action|Comedy\n8,Drama|War\n",
        b"7,1;2;3\n8,4;5\n",
        b'7,"1;2"\n8,"4;5"\n',
        b"7,\t1,\t2\n8,\t3,\t4\n",
        b"7,1,2,\n8,3,4,\n",
        b"7,1,2,3\n8,4\n",
    ],
)
def test_commas_stay_the_separator(content):
    body, output = processed(content, b"0.5\n0.7", **USUAL)
    assert (body, output) == (content[2:].replace(b"\n8,", b"\n"), b"7,0.5\n8,0.7\n")


def test_an_id_may_hold_another_separator():
    assert processed(b"user|7,1.5,2\n", b"0.5", **USUAL) == (b"1.5,2\n", b"user|7,0.5\n")


@pytest.mark.parametrize(
    ("content", "options", "line", "message"),
    [
        (b"a1;1250,5;3,25;7,5", USUAL, 1, "Both ';' and commas"),
        (b"a1\t1,250,000.5", USUAL, 1, "and commas"),
        (b"1,5;2,5", {"join_source": "Input"}, 1, "Both ';' and commas"),
        (b"a1\t1\t2\na2\t1,5\t2", USUAL, 2, r"Both '\\t' and commas"),
        (b"Smith, J;1,5;2,5", {"input_filter": "$[-2:]"}, 1, "Both ';' and commas"),
        (b"a1;hello, world", USUAL, 1, "Both ';' and commas"),
        (b"Sales, May\na1;1,5;2\na2;2,5;3", USUAL, 1, "Both ';' and commas"),
        (b"Sales,,\na1,1,2", USUAL, 1, "title or an empty row"),
        (b'"Sales","",""\n"a1","1","2"', USUAL, 1, "title or an empty row"),
        (b"Sales\na1,1,2", USUAL, 1, "title"),
        (b"a1,1,2\n,,", USUAL, 2, "title or an empty row"),
        (b"1,2\n,", {"join_source": "Input"}, 2, "title or an empty row"),
        (b"1,2,yes,\n3,4,no,", {"input_filter": "$[:-2]"}, 1, "The lines end in ','"),
        (b"1;2;yes;;\n3;4;no;;", {"input_filter": "$[:-2]"}, 1, "The lines end in ';'"),
        (b"a1,1,\na2,2,", USUAL | {"output_filter": "$[0,2]"}, 1, "The lines end in ','"),
    ],
)
def test_columns_in_doubt_are_refused(content, options, line, message):
    with pytest.raises(records.BadRecord, match=message) as caught:
        processed(content, b"0.5\n" * len(content.splitlines()), **options)
    assert caught.value.first == line


def test_an_empty_last_column_that_the_filter_needs_is_a_column():
    options = {"input_filter": "$[1:2]", "join_source": "Input", "output_filter": "$[0,3]"}
    assert processed(b"a1,1,\n", b"0.5", **options) == (b"1,\n", b"a1,0.5\n")


def test_a_join_uses_the_unfiltered_input_as_it_is_spelt():
    assert processed(b'"a,\xff",1.50,""\n007,,2\n', b"0.5\r\n0.7", **USUAL) == (
        b'1.50,""\n,2\n',
        b'"a,\xff",0.5\n007,0.7\n',
    )
    assert processed(b'{"id": 1}\n[2]\n', b'{"p": 3}\n4\n', JSON, join_source="Input")[1] == (
        b'{"id":1,"SageMakerOutput":{"p":3}}\n{"SageMakerInput":[2],"SageMakerOutput":4}\n'
    )


@pytest.mark.parametrize(
    ("arguments", "options", "lines", "message"),
    [
        (
            (b"1\n\n2\n", b"0.5,0.7"),
            {"join_source": "Input"},
            (1, 3),
            "2 records and its reply has 1",
        ),
        ((b"[1]\n[2]", b"[0.5, 0.7]", JSON), {"join_source": "Input"}, (1, 2), "cannot be joined"),
        ((b"1,2\n3\n", b""), {"input_filter": "$[1]"}, (2, 2), "does not fit a list of 1"),
        ((b'{"a": 1}\n{\n', b"", JSON), {"input_filter": "$.a"}, (2, 2), "not JSON"),
    ],
)
def test_a_record_that_does_not_fit_is_named(arguments, options, lines, message):
    with pytest.raises(records.BadRecord, match=message) as caught:
        processed(*arguments, **options)
    assert (caught.value.first, caught.value.last) == lines


def test_a_key_of_a_job_that_is_not_honoured_is_refused():
    with pytest.raises(ConfigError, match="TransformOutput.KmsKeyId"):
        from_request({"TransformOutput": {"S3OutputPath": "s3://a", "KmsKeyId": "k"}})
