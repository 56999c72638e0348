"""What holds for the reader in every dialect."""

import subprocess
import sys
import tracemalloc
from itertools import chain, repeat

import pytest

from midstream import InvalidPayload, MissingExtra, llm
from tests.llm.streams import DIALECTS, answer, body, chat, frame, read, read_chunks, read_whole

each_dialect = pytest.mark.parametrize("dialect", DIALECTS)


@each_dialect
def test_the_dialect_is_detected_past_payloads_that_show_none(dialect):
    reader = llm.Reader()
    events = reader.push(body({"type": "ping"}, {"hello": 1}))
    assert events == [llm.OtherResponseEvent('{"hello": 1}')]
    assert (reader.dialect, reader.messages) == (None, [llm.Message()])
    reader.push(body(*answer(dialect, "a")))
    assert (reader.dialect, reader.message.text) == (dialect, "a")


def test_a_chat_chunk_that_also_has_gemini_members_is_chat():
    assert read_whole(chat("stop", content="a") | {"usageMetadata": {}}).message.text == "a"


def test_an_unknown_dialect_is_refused():
    with pytest.raises(ValueError, match="not 'openai'"):
        llm.Reader("openai")


@each_dialect
@pytest.mark.parametrize(
    "vary",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.replace(b"data: ", b"data:"),
        lambda data: data.replace(b"\n\n", b"  \n\n\n\n"),
        lambda data: data.replace(b", ", b",\ndata: "),
        lambda data: data + b"  \n",
        bytes.rstrip,
    ],
    ids=[
        "BOM",
        "CRLF",
        "CR",
        "no space",
        "blank lines",
        "several lines",
        "last spaces",
        "no last newline",
    ],
)
def test_ordinary_variants_give_the_same_message(dialect, vary):
    data = body(*answer(dialect, "a", "b"))
    assert read_whole(vary(data)).message == read_whole(data).message


@each_dialect
@pytest.mark.parametrize(
    ("pieces", "text"),
    [
        (["a\ud83d", "\ude42b"], "a🙂b"),
        (["\ud83d", "", "\ude42\ud83d", "\ude42"], "🙂🙂"),
        (["a", "\ud83d", "b"], "a\ufffdb"),
        (["\ude42", "a\ud83d"], "\ufffda\ufffd"),
    ],
    ids=["split", "twice", "no low half", "lone halves"],
)
def test_deltas_hold_whole_characters(dialect, pieces, text):
    assert read_whole(*answer(dialect, *pieces)).message.text == text


def test_a_surrogate_pair_split_in_arguments_and_in_reasoning():
    def both(piece):
        return chat(reasoning=piece, tool_calls=[{"index": 0, "function": {"arguments": piece}}])

    outcome = read_whole(both("\ud83d"), both("\ude42"), chat("stop"))
    assert (outcome.message.reasoning, outcome.calls) == ("🙂", [("", "", "🙂")])


def test_no_lone_surrogate_is_left_anywhere_in_a_message():
    odd = {"\ud83d": ["\ude42"]}
    message = read_whole(chat("stop", extra_content=odd) | {"usage": odd}).message
    assert message.usage == message.carry_over[0].data["extra_content"] == {"\ufffd": ["\ufffd"]}


def test_events_are_immutable_and_match():
    created, delta, completed = read(*answer("chat", "a")).events
    with pytest.raises(AttributeError):
        delta.delta = "b"
    match created, delta, completed:
        case llm.ResponseCreated("c1"), llm.OutputTextDelta(text), llm.ResponseCompleted(metadata):
            assert (text, metadata.stop_reason) == ("a", llm.StopReason.STOP)
        case _:
            pytest.fail("the events did not match")


def test_a_message_does_not_change_after_it_was_taken():
    reader = llm.Reader()
    reader.push(frame(chat(content="a")))
    earlier = reader.message
    reader.push(frame(chat(content="b")))
    assert (earlier.text, reader.message.text) == ("a", "ab")


@pytest.mark.parametrize("kind", [bytearray, memoryview])
def test_any_buffer_is_a_chunk(kind):
    outcome = read_chunks([kind(frame(payload)) for payload in answer("chat", "a", "b")])
    assert (outcome.error, outcome.message.text) == (None, "ab")


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        ("", {}),
        (" ", {}),
        ('{"ci', {}),
        ('{"city": "Zü', {"city": "Zü"}),
        ('{"a": [1, {"b": tr', {"a": [1, {}]}),
        ('{"a": 1}', {"a": 1}),
    ],
)
def test_partial_arguments(arguments, value):
    assert llm.ToolCall("", "f", arguments).partial_arguments() == value


def test_partial_arguments_that_are_no_json():
    with pytest.raises(InvalidPayload, match="<call>"):
        llm.ToolCall("", "f", "<call>").partial_arguments()


def test_partial_arguments_name_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jiter", None)
    with pytest.raises(MissingExtra, match=r"midstream\[partial\]"):
        llm.ToolCall("", "f", "{}").partial_arguments()


def test_importing_loads_nothing_heavy():
    code = "import sys, midstream.llm; print(*{'asyncio', 'jiter', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


@each_dialect
def test_memory_follows_the_answer_and_not_the_stream(dialect):
    *start, end = answer(dialect, "a")
    padding = frame(answer(dialect, "word")[-2 - 2 * (dialect == "anthropic")] | {"p": "x" * 5000})
    stream = llm.read(chain([body(*start)], repeat(padding, 2000), [frame(end)]))
    tracemalloc.start()
    try:
        count = sum(type(event) is llm.OutputTextDelta for event in stream)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2001
    assert peak < 2000 * len(padding) / 20
