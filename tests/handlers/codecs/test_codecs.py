import gzip
import io
import struct
import zlib

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st
from rehost.handlers.codecs import arrays, images, media, tables, text
from rehost.handlers.errors import BadRequest, NotAcceptable
from support import CSV, JSON, NPY, npy

TABLES = np_st.arrays(
    float, np_st.array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.floats(-1e9, 1e9)
)


def test_json_is_written_as_the_toolkits_wrote_it():
    value = {"row": np.array([1e-5, np.nan, -np.inf]), "one": np.float32(0.5)}
    assert text.write_json(value) == '{"row": [1e-05, NaN, -Infinity], "one": 0.5}'


@given(TABLES, st.sampled_from(arrays.ENCODABLE))
def test_what_is_encoded_decodes_to_the_same(table, kind):
    assert np.array_equal(arrays.decode(text.as_bytes(arrays.encode(table, kind)), kind), table)


@given(
    st.binary(max_size=80) | st.text('0123456789,;."\r\n\t e-[]{}:', max_size=30).map(str.encode),
    st.sampled_from(arrays.DECODABLE),
    st.booleans(),
)
def test_any_body_decodes_or_is_the_callers_fault(body, kind, numeric):
    try:
        assert arrays.decode(body, kind, numeric=numeric).ndim >= 0
    except BadRequest as error:
        assert error.message


@pytest.mark.parametrize(
    "body",
    [
        b"1,2.5\n3,4",
        b"\xef\xbb\xbf1,2.5\r\n3,4\r\n",
        b"\n1,2.5\n\n  \n3,4\n\n",
        b"1,2.5\r3,4\r",
        b"1;2.5\n3;4",
        b"1;2,5\n3;4",
        b"1\t2.5\n3\t4",
        b'"1", 2.5\n"3","4"',
        b"sep=;\n1;2.5\n3;4",
    ],
)
def test_csv_as_people_save_it(body):
    assert arrays.decode(body, "Text/CSV; charset=utf-8").tolist() == [[1, 2.5], [3, 4]]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_another_encoding_is_read_if_it_is_declared_and_else_is_named(encoding):
    body = '["é"]'.encode(encoding)
    assert text.read_json(body, f'{JSON}; Charset="{encoding}"') == ["é"]
    for each in body, "1,2".encode("utf-16-le"), "1,2".encode("utf-16-be"):
        with pytest.raises(BadRequest, match="charset=utf-16"):
            text.decode(each, CSV)


@given(
    st.lists(st.lists(st.none() | st.integers(0, 9), min_size=3, max_size=3), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
)
def test_an_empty_cell_never_shifts_a_column(table, separator, ending):
    lines = (separator.join("" if cell is None else str(cell) for cell in row) for row in table)
    body = "\ufeff" + "".join(line + ending for line in lines)
    if [None] * 3 in table:
        with pytest.raises(BadRequest, match="empty"):
            tables.read_numbers(body, CSV, ";\t ")
    else:
        np.testing.assert_array_equal(
            tables.read_numbers(body, CSV, ";\t "), np.array(table, float)
        )


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        (b"a,b\n1,2", CSV, "no header row"),
        (b"1,2\n3", CSV, "Line 2 of the CSV has 1 cells"),
        (b"1,234;5\n6;7", CSV, "decimals or thousands"),
        (b"1,2\n,\n", CSV, "only empty cells"),
        (b"\xe9,1", CSV, "not utf-8"),
        (b" \n", CSV, "empty"),
        (b"", JSON, "empty"),
        (b"[1,", JSON, "not valid JSON"),
        (b"[[1],[1,2]]", JSON, "equal length"),
        (b"[" * 100_000, JSON, "nested too deeply"),
        (npy(np.array([{}]), allow_pickle=True), NPY, "pickled"),
        (
            npy(np.zeros(1)).replace(b"(1,), }        ", b"(999999999,), }"),
            NPY,
            "claims 7,999,999,992",
        ),
        (b"a=1", media.FORM, "curl"),
        (b"1", None, "no Content-Type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_names_the_cause(body, kind, message):
    with pytest.raises(BadRequest, match=message):
        arrays.decode(body, kind)


def test_csv_keeps_the_toolkits_shapes_and_types():
    assert arrays.decode("1,2", CSV).shape == arrays.decode("1\n2", CSV).shape == (2,)
    assert (arrays.decode("1", CSV).shape, arrays.decode("1", CSV).dtype) == ((), np.int64)
    assert arrays.encode([1, 2], CSV) == "1\n2\n"


def test_npz_is_a_sparse_matrix():
    out = io.BytesIO()
    scipy.sparse.save_npz(out, scipy.sparse.csr_matrix([[0, 2]]))
    assert arrays.decode(out.getvalue(), media.NPZ).toarray().tolist() == [[0, 2]]


def test_an_image_header_claiming_gigabytes_is_refused():
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0))
    with pytest.raises(BadRequest, match="limit of 89,000,000 pixels"):
        images.decode(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        (None, JSON),
        ("text/html, TEXT/CSV, application/json", CSV),
        ("application/json;q=0.5, text/csv; q=0.9", CSV),
        ("text/html,*/*;q=0.8", JSON),
        ("*/*, text/csv", CSV),
        ("text/*", CSV),
        ("application/json;q=0, */*", CSV),
        ("text/html, image/gif, *; q=.2, */*; q=.2", JSON),
        ("text/csv; charset=utf-8,", CSV),
    ],
)
def test_accept_lists_and_weights(accept, chosen):
    assert media.choose(accept, arrays.ENCODABLE) == chosen


@pytest.mark.parametrize("accept", ["csv", "a/b/c", ",", "text/html", "*/*;q=0"])
def test_an_accept_that_nothing_meets_is_named(accept):
    with pytest.raises(NotAcceptable, match="Set Accept to one of"):
        media.choose(accept, arrays.ENCODABLE)


@pytest.mark.parametrize(
    ("accept", "label"),
    [
        ("text/csv; charset=utf-8", "text/csv; charset=utf-8"),
        ("text/plain;q=0.5, text/csv, image/png", CSV),
        ("text/csv;q=0, */*", JSON),
        ("text/*", JSON),
        ("csv, json", JSON),
    ],
)
def test_a_scripts_reply_is_labelled_with_one_type(accept, label):
    assert media.label(accept, JSON) == label


def test_a_gzip_body_is_named():
    with pytest.raises(Exception, match="compressed with gzip"):
        arrays.decode(gzip.compress(b"[1]"), "application/json")
