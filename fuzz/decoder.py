"""Fuzz `midstream.sse.Decoder`: python fuzz/decoder.py -max_total_time=120

However the bytes are cut, the events, the state and the error must be those of the tests' plain
model of the standard. Most bytes of an input stand for a word of the format.
"""

import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

with atheris.instrument_imports(include=["midstream"]):
    from midstream.sse.fields import frame_payload, parse_frame
    from tests.sse.model import actual, cut_at, expected, frames_of

WORDS = [
    *(b"data: ", b"event: ", b"id: ", b"retry: ", b"data", b"event", b"id", b":", b" ", b"\0"),
    *(b"\n", b"\n", b"\n\n", b"\r", b"\r\n", b"\xef\xbb\xbf", "é".encode(), b"7" * 60, b"x" * 500),
]


def check(raw):
    choices = atheris.FuzzedDataProvider(raw)
    options = {
        "errors": choices.PickValueInList(["strict", "replace"]),
        "max_event_bytes": choices.PickValueInList([2**30, 2**30, 520, 20, 1]),
    }
    cuts = choices.ConsumeIntList(choices.ConsumeIntInRange(0, 6), 2)
    codes = choices.ConsumeBytes(choices.remaining_bytes())
    stream = b"".join(WORDS[code % len(WORDS)] if code < 0xC0 else bytes([code]) for code in codes)

    outcome = expected(stream, **options)
    assert actual([stream], **options) == outcome
    assert actual(cut_at(stream, [cut % (len(stream) + 1) for cut in cuts]), **options) == outcome
    for frame in frames_of(stream):
        assert frame_payload(frame) == parse_frame(frame).data


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
