import pytest

from midstream import InvalidPayload, InvalidUtf8, NoData
from midstream.sse import Event, decode_event, frame_data, split_frames


@pytest.mark.parametrize(
    ("text", "frames", "rest"),
    [
        ("", [], ""),
        ("data: a\n\ndata: b\n\n", ["data: a", "data: b"], ""),
        (": hi\n\n\n\ndata: b\n", [": hi"], "data: b\n"),
        ("\ufeffevent: a\r\ndata: é\r\n\r\ndata: b\r", ["event: a\ndata: é"], "data: b\r"),
        ("data: a\u2028\u2028b", [], "data: a\u2028\u2028b"),
    ],
)
def test_split_frames(text, frames, rest):
    assert split_frames(text) == (frames, rest)


@pytest.mark.parametrize(
    ("frame", "data"),
    [
        ("data: a", "a"),
        (": comment\nevent: x\nunknown: y\ndata: a\r\ndata:b\n", "a\nb"),
        ("data:  a \t", " a \t"),
        ("data\ndata", "\n"),
        ("\ufeffdata: é", "é"),
        (": data: a", ""),
        ("", ""),
    ],
)
def test_frame_data(frame, data):
    assert frame_data(frame) == data


@pytest.mark.parametrize("ending", ["", "\n", "\n\n", "\r\n\r\n"])
def test_decode_event(ending):
    block = 'id: abc123:7\nevent: status\ndata: {"a":\ndata: 1}' + ending
    event = Event('{"a":\n1}', "status", "abc123:7")
    assert decode_event(block) == decode_event(block.encode()) == event


def test_empty_data_is_still_data():
    assert decode_event("data:") == Event("")


@pytest.mark.parametrize("block", ["", ": keep-alive\n\n", "id: 1\nevent: a\n\n"])
def test_a_block_without_data_is_refused(block):
    with pytest.raises(NoData):
        decode_event(block)


def test_a_second_event_is_not_dropped_in_silence():
    with pytest.raises(InvalidPayload, match="2 events"):
        decode_event("data: a\n\ndata: b\n\n")


@pytest.mark.parametrize("helper", [split_frames, frame_data, decode_event])
def test_a_lone_surrogate_is_refused(helper):
    with pytest.raises(InvalidUtf8):
        helper("data: \ud800\n\n")
