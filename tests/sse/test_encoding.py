import dataclasses
import enum
import json
import re
from types import MappingProxyType

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midstream import InvalidField, InvalidPayload, InvalidUtf8, MidstreamError
from midstream.sse import Event, decode, decode_event, encode, encode_event, event_id, keep_alive
from midstream.sse.encoding import encode_json
from tests.sse.model import Outcome, expected, frames_of

AWKWARD = ["\n", "\r", "\r\n", "\0", " ", ":", "data: ", "id: 1", "\x85", "\u2028", "\ufeff", "é"]
texts = st.text() | st.lists(st.sampled_from(AWKWARD), max_size=5).map("".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@dataclasses.dataclass
class Plain:
    taskId: str


class Struct(msgspec.Struct, rename="camel"):
    task_id: str


class Model(pydantic.BaseModel):
    task_id: str = pydantic.Field(alias="taskId")


class Kind(str, enum.Enum):  # noqa: UP042 (unlike a StrEnum, it formats as "Kind.DELTA")
    DELTA = "delta"


def test_the_order_of_fields():
    assert encode("x") == b"data: x\n\n"
    assert encode("x", retry=0, event="a", id=1) == b"id: 1\nevent: a\nretry: 0\ndata: x\n\n"
    assert encode_event("t", "a", 7, {"k": 1}) == b'id: t:7\nevent: a\ndata: {"k":1}\n\n'
    assert encode_event("t", None, 7, '{"k": 1}') == b'id: t:7\ndata: {"k": 1}\n\n'


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_text_and_bytes_get_a_data_line_for_each_line(kind):
    text = "é\r\n b\rc\n"
    assert (
        encode(text)
        == encode(kind(text.encode()))
        == "data: é\ndata:  b\ndata: c\ndata: \n\n".encode()
    )


def test_keep_alive():
    assert keep_alive() == b": keep-alive\n\n"
    assert keep_alive(blank_line=False) == b": keep-alive\n"
    assert list(decode([keep_alive(), keep_alive(blank_line=False), encode("x")])) == [Event("x")]


@settings(max_examples=300)
@given(texts, st.none() | texts, st.none() | texts, st.none() | st.integers(0, 10**9))
def test_decoding_reverses_encoding_and_no_value_adds_a_field(data, name, id, retry):
    if re.search("[\r\n\0]", f"{name}{id}"):
        with pytest.raises(InvalidField):
            encode(data, event=name, id=id, retry=retry)
        return
    encoded = encode(data, event=name, id=id, retry=retry)
    event = Event(re.sub("\r\n?", "\n", data), name, id)
    assert expected(encoded) == Outcome([event], id or "", retry)
    assert list(decode([encoded])) == [event]
    [frame] = frames_of(encoded)
    fields = sum(value is not None for value in (name, id, retry))
    assert frame.count(b"\n") == fields + event.data.count("\n")


@given(json_values.filter(lambda value: not isinstance(value, str)))
def test_json_is_one_line_for_any_line_splitter(value):
    line, blank = encode(value).decode().splitlines()
    assert (json.loads(line.removeprefix("data: ")), blank) == (value, "")
    assert line.encode() == b"data: " + encode_json(value)


@pytest.mark.parametrize(
    "awkward", ["", "x", "\n", "\r", "\0", "\ud800", Kind.DELTA, None, -1, True]
)
@pytest.mark.parametrize("position", range(4))
def test_encode_event_is_encode_with_an_event_id(position, awkward):
    def outcome(call):
        try:
            return call()
        except MidstreamError as error:
            return repr(error)

    arguments = ["task", "name", 7, "payload"]
    arguments[position] = awkward
    task_id, name, seq, payload = arguments
    assert outcome(lambda: encode_event(*arguments)) == outcome(
        lambda: encode(payload, event=name, id=event_id(task_id, seq))
    )


@pytest.mark.parametrize(
    "make", [dict, Plain, Model, lambda taskId: Struct(taskId), lambda **k: MappingProxyType(k)]
)
def test_models_become_json_under_their_wire_names(make):
    value = make(taskId="é\u2029")
    assert encode(value) == 'data: {"taskId":"é\\u2029"}\n\n'.encode()
    assert encode([value]) == 'data: [{"taskId":"é\\u2029"}]\n\n'.encode()


def test_subclasses_of_builtins_are_sent_as_their_values():
    class Loud(str):
        def __str__(self):
            return "\n\ndata: injected"

    class Score(float):
        pass

    for text in (Kind.DELTA, Loud("delta")):
        assert decode_event(encode(text, event=text, id=text)) == Event("delta", "delta", "delta")
        assert encode([text, Score(0.5)]) == b'data: ["delta",0.5]\n\n'
        assert event_id(text, 1) == "delta:1"


def test_raw_json_cannot_add_a_frame():
    [event] = decode([encode({"a": msgspec.Raw(b"[\n\n1]")})])
    assert json.loads(event.data) == {"a": [1]}


def test_what_cannot_be_json_is_refused():
    cycle = []
    cycle.append(cycle)
    for value in (object(), {"a": {(1, 2): 3}}, cycle, ["\ud800"], Model, msgspec.Raw(b"\xff")):
        with pytest.raises(InvalidPayload, match="cannot become JSON"):
            encode(value)


@pytest.mark.parametrize("data", ["a\ud800", b"a\xff"])
def test_text_that_is_not_utf8_is_refused(data):
    with pytest.raises(InvalidUtf8, match="UTF-8"):
        encode(data, event="a")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("event", value) for value in ("\ud800", b"a", 1, ["a"])),
        *(("id", value) for value in ("\ud800", 1.5, True)),
        *(("retry", value) for value in (-1, 1.5, True, "1\ndata: x", 10**100)),
    ],
)
def test_wrong_fields_are_refused_by_name(field, value):
    with pytest.raises(InvalidField, match=field):
        encode("x", **{field: value})


def test_more_names_than_are_remembered():
    names = [f"name {number}" for number in range(600)] + ["long" * 100]
    for name in names * 2:
        assert encode("a", event=name) == f"event: {name}\ndata: a\n\n".encode()
