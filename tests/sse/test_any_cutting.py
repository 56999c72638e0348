"""However the bytes are cut, and whichever path takes them, the result is the model's."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from midstream import EventTooLarge
from midstream.sse import Decoder, FrameDecoder, split_frames
from midstream.sse.fields import frame_payload, parse_frame
from midstream.sse.framing import Framer
from tests.sse.model import actual, cut_at, cut_every, expected, feed, frames_of
from tests.sse.streams import VALID_VALUES, cut_streams, streams, valid_frames

limits = st.sampled_from([2**30, 2**30, 600]) | st.integers(1, 40)
error_modes = st.sampled_from(["strict", "replace"])


@settings(max_examples=400)
@given(cut_streams(), error_modes, limits)
def test_the_decoder_follows_the_model(chunks, errors, limit):
    stream = b"".join(chunks)
    outcome = expected(stream, errors, limit)
    for cutting in (chunks, [stream], cut_every(stream, 1)):
        assert actual(cutting, errors=errors, max_event_bytes=limit) == outcome


def test_every_frame_of_up_to_three_lines_follows_the_model():
    lines = [b"data: a", b"data:b", b"data: ", b"event: c", b"event: ", b"event:d", b"id: e"]
    lines += [b"id: \0", b"id: ", b"id:f", b"retry: 1", b": data: g", b"data", b"xdata: h", b""]
    for count in (1, 2, 3):
        for chosen in itertools.product(lines, repeat=count):
            frame = b"\n".join(chosen)
            assert frame_payload(frame) == parse_frame(frame).data, frame
            for stream in (frame + b"\n\n", (frame + b"\n\n") * 2 + b":" * 600 + b"\n\n"):
                assert actual([stream]) == expected(stream), stream


def test_every_short_run_of_newlines_is_framed_alike_at_every_cut():
    for length in range(7):
        for stream in map(bytes, itertools.product(b"a\r\n", repeat=length)):
            for offsets in itertools.combinations_with_replacement(range(length + 1), 2):
                assert feed(Framer(), cut_at(stream, offsets)) == (frames_of(stream), None)


@given(cut_streams(), limits)
def test_the_error_is_the_same_to_the_letter(chunks, limit):
    errors = {
        repr(feed(kind(max_event_bytes=limit), cutting)[1])
        for kind in (Decoder, FrameDecoder)
        for cutting in (chunks, [b"".join(chunks)])
    }
    assert len(errors) == 1


@given(cut_streams(), limits)
def test_frames_follow_the_model(chunks, limit):
    all_frames = frames_of(b"".join(chunks))
    allowed = list(itertools.takewhile(lambda frame: len(frame) <= limit, all_frames))
    frames, error = feed(Framer(limit), chunks)
    assert frames == allowed
    assert isinstance(error, EventTooLarge) == (allowed != all_frames)
    texts, _ = feed(FrameDecoder(errors="replace", max_event_bytes=limit), chunks)
    assert texts == [frame.decode(errors="replace") for frame in allowed]


@given(cut_streams())
def test_the_tail_does_not_depend_on_the_cutting(chunks):
    in_pieces, at_once = Framer(), Framer()
    for chunk in chunks:
        in_pieces.push(chunk)
    at_once.push(b"".join(chunks))
    tail = at_once.tail
    assert in_pieces.tail == tail
    assert at_once.finish() == ([tail.removesuffix(b"\n")] if tail else [])


@given(valid_frames)
def test_the_payload_shortcut_equals_the_general_parser(frame):
    assert frame_payload(frame) == parse_frame(frame).data


@given(streams([value for value in VALID_VALUES if value != "\ufeff".encode()]), st.data())
def test_split_frames_can_be_fed_its_own_rest(stream, data):
    text = stream.decode()
    frames, rest = [], ""
    for part in cut_at(text, data.draw(st.lists(st.integers(0, len(text)), max_size=6))):
        complete, rest = split_frames(rest + part)
        frames += complete
    assert frames == FrameDecoder().push(stream)
