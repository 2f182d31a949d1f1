from hypothesis import given
from hypothesis import strategies as st
from rehost.handlers.worker import protocol

TEXT = st.text(st.characters(), max_size=8) | st.just("\udc80")
MESSAGES = st.one_of(
    st.builds(
        protocol.Submit,
        st.integers(0),
        TEXT,
        TEXT,
        TEXT,
        TEXT,
        st.dictionaries(TEXT, TEXT),
        st.binary(),
    ),
    st.builds(protocol.Chunk, st.integers(0), st.binary()),
    st.builds(protocol.Finished, st.integers(0), st.none() | TEXT),
    st.builds(protocol.Progress),
)


@given(st.lists(st.lists(MESSAGES, min_size=1, max_size=3), max_size=4), st.integers(1, 200))
def test_messages_arrive_whole_wherever_the_stream_is_cut(writes, size):
    stream = b"".join(piece for each in writes for piece in protocol.encode(each))
    decoder = protocol.Decoder()
    pieces = (stream[at : at + size] for at in range(0, len(stream), size))
    assert [message for piece in pieces for message in decoder.feed(piece)] == sum(writes, [])
