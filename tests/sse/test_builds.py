"""What compiling could change, and must not. CI runs these on both builds."""

import copy
import enum
import importlib
import inspect
import math
import os
import pickle
import subprocess
import sys
import typing
import weakref
from importlib.machinery import ExtensionFileLoader

import pytest

from midstream import EventTooLarge, InvalidEventId, InvalidField, InvalidUtf8, sse
from midstream.sse import Decoder, Event, FrameDecoder, encode, encode_event
from tests.sse.builds import COMPILED_MODULES


def build_of(module_name):
    loader = importlib.import_module(module_name).__spec__.loader
    return "compiled" if isinstance(loader, ExtensionFileLoader) else "interpreted"


def test_the_run_uses_the_build_that_it_means_to():
    expected = os.environ.get("EXPECTED_BUILD") or build_of(COMPILED_MODULES[0])
    assert {build_of(name) for name in COMPILED_MODULES} == {expected}
    version = subprocess.check_output([sys.executable, "-m", "midstream", "--version"], text=True)
    assert version.endswith(f" ({expected})\n")


@pytest.mark.parametrize("name", sse.__all__)
def test_public_names_keep_their_docstrings_and_annotations(name):
    public = getattr(sse, name)
    assert public.__doc__
    parameters = inspect.signature(public).parameters.values()
    assert all(parameter.annotation is not parameter.empty for parameter in parameters)


class Counting(Decoder):
    def __init__(self):
        super().__init__()
        self.pushes = 0

    def push(self, chunk):
        self.pushes += 1
        return super().push(chunk)


def test_a_subclass_overrides_and_adds():
    decoder = Counting()
    assert decoder.push(b"data: a") + decoder.finish() == [Event("a")]
    assert decoder.pushes == 2
    assert weakref.ref(decoder)() is decoder
    assert copy.copy(decoder).pushes == pickle.loads(pickle.dumps(decoder)).pushes == 2
    assert Decoder.push.__doc__
    assert "chunk" in typing.get_type_hints(Decoder.push)


COPIERS = [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("duplicate", COPIERS)
def test_a_copy_has_the_state_and_goes_its_own_way(duplicate):
    decoder = Decoder(errors="replace", max_event_bytes=20)
    decoder.push(b"id: 1\nretry: 5\n\ndata: a\r")
    twin = duplicate(decoder)
    assert (twin.last_event_id, twin.retry) == ("1", 5)
    assert twin.push(b"\ndata: \xff\n\nid: 2\n\n") == [Event("a\n\ufffd")]
    assert (decoder.finish(), decoder.last_event_id) == ([Event("a")], "1")
    with pytest.raises(EventTooLarge):
        twin.push(b"x" * 21)
    with pytest.raises(EventTooLarge):
        duplicate(twin).finish()

    frames = FrameDecoder()
    frames.push(b": a")
    assert duplicate(frames).finish() == frames.finish() == [": a"]
    assert duplicate(Event("a", "b", "c")) == Event("a", "b", "c")


@pytest.mark.parametrize("id", ["7", None])
def test_the_last_event_id_can_be_set(id):
    decoder = Decoder()
    decoder.last_event_id = id
    decoder.push(b"event: a\ndata: b\n\n")
    assert decoder.last_event_id == id
    decoder.push(b"id: 8\n\n")
    assert decoder.last_event_id == "8"


@pytest.mark.parametrize("limit", [1e6, math.inf, 10**30])
def test_the_limit_may_be_any_number(limit):
    assert Decoder(max_event_bytes=limit).push(b"data: a\n\n") == [Event("a")]


@pytest.mark.parametrize("limit", ["10", None])
def test_a_limit_that_is_no_number_is_refused(limit):
    with pytest.raises(TypeError, match="not supported between"):
        Decoder(max_event_bytes=limit)


class OddBytes(bytes):
    def endswith(self, *_):
        return False

    def decode(self, *_):
        return "other"


class OddText(str):
    def __str__(self):
        return "other\n"

    def encode(self, *_):
        return b"other\n"


class Kind(str, enum.Enum):  # noqa: UP042 (unlike a StrEnum, it formats as its name)
    TICK = "tick"


@pytest.mark.parametrize("kind", [OddBytes, bytearray, memoryview])
def test_anything_like_bytes_counts_as_its_bytes(kind):
    assert Decoder().push(kind(b"data: a\n\n")) == [Event("a")]
    assert sse.decode_event(kind(b"data: a")) == Event("a")
    assert encode(kind(b"a")) == b"data: a\n\n"


@pytest.mark.parametrize("tick", [OddText("tick"), Kind.TICK])
def test_a_subclass_of_str_counts_as_its_characters(tick):
    assert encode(tick, event=tick, id=tick) == b"id: tick\nevent: tick\ndata: tick\n\n"
    assert encode_event(tick, tick, 1, tick) == b"id: tick:1\nevent: tick\ndata: tick\n\n"


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: encode("a", event=1), InvalidField),
        (lambda: encode("a", event=b"a"), InvalidField),
        (lambda: encode("a", id=True), InvalidField),
        (lambda: encode("a", id=1.5), InvalidField),
        (lambda: encode("a", retry="1"), InvalidField),
        (lambda: encode("a", retry=True), InvalidField),
        (lambda: encode("a", event="\ud800"), InvalidField),
        (lambda: encode("\ud800"), InvalidUtf8),
        (lambda: encode_event("\ud800", "a", 1, "b"), InvalidField),
        (lambda: encode_event(1, "a", 1, "b"), InvalidEventId),
        (lambda: encode_event("t", "a", True, "b"), InvalidEventId),
        (lambda: encode_event("t", "a", "1", "b"), InvalidEventId),
        (lambda: encode_event("t", 1, 1, "b"), InvalidField),
        (lambda: sse.parse_event_id("t:\ud800"), InvalidEventId),
        (lambda: sse.frame_data("data: \ud800"), InvalidUtf8),
    ],
)
def test_a_wrong_argument_gets_the_documented_error(call, error):
    with pytest.raises(error):
        call()
