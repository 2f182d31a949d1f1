"""RecordIO, against records that are put together by hand from protobuf's wire format."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.handlers import RequestError
from rehost.handlers.codecs import recordio

FLOAT32, FLOAT64, INT32 = 2, 3, 7


def field(number, content):
    assert len(content) < 128
    return bytes([number << 3 | 2, len(content)]) + content


def entry(values, keys=(), shape=(), name=b"values", kind=FLOAT32, holder=1):
    layout = {FLOAT32: "f", FLOAT64: "d", INT32: "B"}[kind]
    parts = struct.pack(f"<{len(values)}{layout}", *values), bytes(keys), bytes(shape)
    tensor = b"".join(field(number, each) for number, each in enumerate(parts, 1) if each)
    return field(holder, field(1, name) + field(2, field(kind, tensor)))


def framed(*records):
    return b"".join(
        struct.pack("<II", 0xCED7230A, len(r)) + r + bytes(-len(r) % 4) for r in records
    )


_ROWS = st.tuples(
    st.lists(st.integers(0, 99), max_size=4),
    st.lists(st.integers(0, 99), max_size=4),
    st.lists(st.integers(1, 99), max_size=2),
    st.sampled_from([FLOAT32] * 6 + [FLOAT64, INT32]),
    st.sampled_from([b""] * 4 + [entry([7], holder=2), entry([7], [1], [5], name=b"other")]),
)


@given(st.lists(_ROWS, min_size=1, max_size=4))
def test_each_record_keeps_its_own_values_keys_and_shape(rows):
    found = recordio.read(framed(*(entry(*row[:3], kind=row[3]) + row[4] for row in rows)))
    assert [each.tolist() for each in found] == [
        [value for row in rows for value in row[0]],
        [key for row in rows for key in row[1]],
        [len(row[0]) for row in rows],
        [len(row[1]) for row in rows],
        [row[2][0] if row[2] else 0 for row in rows],
    ]


def test_the_columns_of_dense_and_sparse_rows_together():
    body = framed(entry([1, 2]), entry([3], [4], [9]), entry([], [], [9]), entry([4, 5, 6]))
    assert recordio.read(body).columns().tolist() == [0, 1, 4, 0, 1, 2]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        framed(entry([1, 2]))[:-4],
        framed(entry([1])) + b"\0",
        framed(entry([1]), b""),
        framed(entry([1]), entry([1], name=b"other")),
        framed(entry([1]), entry([1, 2])[:-4]),
    ],
)
def test_a_damaged_body_is_refused(body):
    with pytest.raises(RequestError) as caught:
        recordio.read(body)
    assert caught.value.status == 400


@pytest.mark.parametrize(("dtype", "kind"), [("float32", FLOAT32), ("float64", FLOAT64)])
def test_each_row_is_written_as_a_record_of_labels(dtype, kind):
    labels = {"a": np.array([1, 0]), "bc": np.array([[0.5, 2, 3], [4, 5, 6]])}
    records = [
        entry([a], name=b"a", kind=kind, holder=2) + entry(bc, name=b"bc", kind=kind, holder=2)
        for a, bc in zip(*labels.values(), strict=True)
    ]
    assert recordio.write(labels, dtype) == framed(*records)
