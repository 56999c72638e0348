"""Events of very many lines, or very long ones."""

import tracemalloc

import pytest

from midstream import InvalidUtf8
from midstream.sse import Decoder, Event, decode
from midstream.sse.fields import frame_payload, parse_frame
from tests.sse.model import actual, cut_every, expected

READERS = {
    "decode": lambda frame: next(decode(cut_every(frame, 16384))).data.encode(),
    "parse_frame": lambda frame: parse_frame(frame).data,
    "frame_payload": frame_payload,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("lines", "data"), [(b"data: ab\n", b"ab\n"), (b":a\n", b""), (b":a\ndata:ab\n", b"ab\n")]
)
def test_memory_is_a_few_times_the_size(reader, lines, data):
    frame = lines * 25_000 + b"data: end"
    tracemalloc.start()
    try:
        result = READERS[reader](frame)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result == data * 25_000 + b"end"
    assert peak < 5 * len(frame)


def test_tiny_chunks_take_no_more_memory_than_large_ones():
    decoder = Decoder()
    tracemalloc.start()
    try:
        for number in range(20_000):
            decoder.push(b"%03d" % (number % 1000))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2 * len(decoder.tail)


@pytest.mark.parametrize("errors", ["strict", "replace"])
@pytest.mark.parametrize("before", [b"", b"event: a\n", b"data: a\n", b"data: a\n\n"])
@pytest.mark.parametrize("after", [b"", "é".encode(), b"\xff", b"\ndata: b", b"\r\nid: 1"])
def test_a_huge_line(before, after, errors):
    stream = before + b"data: " + b"x" * 70_000 + after + b"\n\n"
    assert actual(cut_every(stream, 16384), errors=errors) == expected(stream, errors)


MANY_COMMENTS = (b": " + b"x" * 1000 + b"\n") * 70


@pytest.mark.parametrize("before", [b"", b"data: a\n", b"id: 1\ndata: a\n\n", b"retry: 5\n"])
@pytest.mark.parametrize("between", [b"", b"\n", b"\n\n", b"id: 2\n", b":\xff\n", b"\n:\xff\n"])
@pytest.mark.parametrize("after", [b"", b"\n", b"data: b\n\n", b"\ndata: b\n\n"])
def test_skipping_comments_loses_no_field_blank_line_or_fault(before, between, after):
    stream = before + MANY_COMMENTS + between + b": one more\n" + after
    assert actual([stream]) == expected(stream)


def test_a_fault_in_a_later_data_line_keeps_the_earlier_events():
    decoder = Decoder()
    with pytest.raises(InvalidUtf8) as raised:
        decoder.push(b"id: 1\ndata: a\n\nid: 2\nretry: 5\ndata: b\ndata: \xff\n\n")
    assert raised.value.events == [Event("a", id="1")]
    assert (decoder.last_event_id, decoder.retry) == ("1", None)
