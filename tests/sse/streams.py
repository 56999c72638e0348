"""Hypothesis strategies for streams that come close to the usual shapes, and miss them."""

from hypothesis import strategies as st

from tests.sse.model import cut_at

# Long values put runs on both sides of the length at which the decoder changes its method.
TEXTS = ["", "x", " x", "7", "é🙂", "\0", "\ufeff", "\u2028", "data: y", "id: 1", "long " * 110]
VALID_VALUES = [text.encode() for text in TEXTS]
INVALID_VALUES = [b"\xff", b"\xe2\x82", b"\xed\xa0\x80"]
USUAL = [b"data: ", b"event: ", b"id: "]
UNUSUAL = [b"data:", b"data", b"event:", b"id:", b"id", b"retry: ", b"error: ", b": ", b"x", b""]


def frames(values):
    openings = st.sampled_from(USUAL * 8 + UNUSUAL)
    line = st.builds(bytes.__add__, openings, st.sampled_from(values))
    return st.lists(line, min_size=1, max_size=4).map(b"\n".join)


valid_frames = frames(VALID_VALUES)


@st.composite
def streams(draw, values=VALID_VALUES * 6 + INVALID_VALUES):
    gaps = st.sampled_from([b"\n\n"] * 6 + [b"\n\n\n", b"\n\n\n\n", b"\r\r", b"\n\r\n", b"\n", b""])
    parts = draw(st.lists(st.builds(bytes.__add__, frames(values), gaps), max_size=6))
    opening = draw(st.sampled_from([b"", b"", b"\xef\xbb\xbf", b"\n"]))
    newline = draw(st.sampled_from([b"\n", b"\n", b"\r\n", b"\r"]))
    return (opening + b"".join(parts)).replace(b"\n", newline)


@st.composite
def cut_streams(draw):
    stream = draw(streams())
    near_newlines = [
        i + step for i, byte in enumerate(stream) if byte in b"\r\n" for step in (0, 1)
    ]
    offsets = st.integers(0, len(stream)) | st.sampled_from([1, 2, *near_newlines])
    return cut_at(stream, draw(st.lists(offsets, max_size=8)))
