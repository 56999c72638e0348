"""Streams as gateways, shells and people hand them over."""

import gzip
import json
import tracemalloc

import pytest

from midstream import EventTooLarge, InvalidPayload, StreamFailed, StreamTruncated, llm
from midstream.sse.payloads import mend
from tests.llm.streams import (
    DIALECTS,
    DONE,
    answer,
    body,
    chat,
    gemini,
    read,
    read_chunks,
    read_whole,
)

each_dialect = pytest.mark.parametrize("dialect", DIALECTS)
METER = b"\r100   536    0   536    0     0    760      0 --:--:--  0:00:01 --:--:--   759"


def delta_of(dialect, text):
    pairs = zip(answer(dialect, text), answer(dialect, "other"), strict=True)
    return next(payload for payload, other in pairs if payload != other)


def each_line(prefix):
    return lambda data: b"".join(prefix + line for line in data.splitlines(keepends=True))


DAMAGES = {
    "a space": lambda data: data.replace(b"data:", b" data:"),
    "an indent": each_line(b"    "),
    "tabs": each_line(b"\t"),
    "a quotation": each_line(b"> "),
    "a log's prefix": each_line(b"[2027-01-02 10:00:00] INFO "),
    "curl's meter": lambda data: data.replace(b"\n\n", b"\n\n" + METER) + b"\n",
    "a BOM in each": lambda data: data.replace(b"data:", b"\xef\xbb\xbfdata:"),
    "a heartbeat without its newline": lambda data: data.replace(b"data:", b": pingdata:"),
    "capitals": lambda data: data.replace(b"data:", b"Data:"),
    "no blank lines": lambda data: data.replace(b"\n\n", b"\n"),
    "no blank lines, ids": lambda data: data.replace(b"\n\n", b"\nid: 1\n"),
    "one blank line missing": lambda data: data.replace(b"\n\n", b"\n", 1),
    "nulls": lambda data: data.replace(b"\n\n", b"\n\ndata: null\n\n"),
    "an empty chat chunk first": lambda data: body(chat(role="assistant", content="")) + data,
}


@each_dialect
@pytest.mark.parametrize("damage", DAMAGES)
def test_no_text_is_lost(dialect, damage):
    data = body(*answer(dialect, "Do ", "not ", "delete"))
    outcome = read_whole(DAMAGES[damage](data))
    assert (outcome.dialect, outcome.message) == (dialect, read_whole(data).message)


@each_dialect
@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_does_not_hide_a_cut(dialect, damage):
    data = body(*answer(dialect, "a", "b")[:-2])
    assert type(read(DAMAGES[damage](data)).error) is StreamTruncated


@pytest.mark.parametrize(
    "frame",
    [
        b'data: {\ndata:  "a": {}\ndata: }',
        b'data: {"a":\ndata: {}\nevent: x\ndata: }',
        b'data: {"a": 1}\nevent: error\nid: 1',
        b': data: {"a": 1}',
        b'{\n  "content": "data: {}"\n}',
        b"metadata: none",
    ],
)
def test_a_sound_frame_is_not_mended(frame):
    assert mend(frame) is frame


def test_mending_keeps_names_and_ids_with_their_events():
    first, second = b"event: a\ndata: {}\nid: 1", b"event: b\ndata: []\nid: 2"
    assert mend(first + b"\n" + second) == first + b"\n\n" + second
    first, second = b"id: 1\ndata: {}", b"id: 2\ndata: [DONE]"
    assert mend(first + b"\n" + second) == first + b"\n\n" + second


@each_dialect
def test_a_payload_without_its_field_name_is_not_skipped(dialect):
    *start, end = answer(dialect, "a")
    outcome = read(*start, json.dumps(delta_of(dialect, "b")).encode() + b"\n\n", end)
    assert (type(outcome.error), outcome.message.text) == (InvalidPayload, "a")


@each_dialect
@pytest.mark.parametrize("number", ["4", "0", "-0", "0.50", "1e3", "12345678901234567890123"])
def test_digits_that_come_as_a_number_stay_as_written(dialect, number):
    data = body(*answer(dialect, "[", "NUMBER", "]")).replace(b'"NUMBER"', number.encode())
    assert read_whole(data).message.text == f"[{number}]"


def test_a_number_in_reasoning():
    assert (
        read_whole(chat(reasoning_content=0), chat("stop", reasoning=7)).message.reasoning == "07"
    )


@each_dialect
def test_content_after_the_end_needs_another_end(dialect):
    whole, more = [*answer(dialect, "a"), DONE], delta_of(dialect, "b")
    outcome = read(*whole, more)
    assert (type(outcome.error), outcome.message.text) == (StreamTruncated, "ab")
    assert outcome.message.metadata.stop_reason is None
    assert type(read(*whole, body(more)[:-9]).error) is StreamTruncated
    assert read_whole(*whole, more, answer(dialect)[-1]).message.text == "ab"


def test_the_start_of_a_second_chat_answer_is_not_the_end_of_the_first():
    second = chat(role="assistant") | {"id": "c2"}
    assert type(read(*answer("chat", "a"), DONE, second).error) is StreamTruncated


def test_a_finish_reason_on_every_chunk_says_nothing():
    chunks = chat("stop", content="a"), chat("stop", content="b")
    assert type(read(*chunks).error) is StreamTruncated
    assert read_whole(*chunks, DONE).message.metadata.stop_reason == "stop"
    assert read_whole(*chunks, chat("stop")).message.text == "ab"


@pytest.mark.parametrize("dialect", ["responses", "anthropic", "interactions"])
def test_a_gateway_that_starts_again_does_not_get_its_answers_joined(dialect):
    again = body(*answer(dialect, "b")).replace(b'1"', b'2"')
    outcome = read(answer(dialect)[0], delta_of(dialect, "a"), again)
    assert ("another answer" in str(outcome.error), outcome.message.text) == (True, "a")


def test_an_empty_chat_chunk_does_not_make_an_unknown_format_an_empty_answer():
    outcome = read(chat(role="assistant"), {"type": "content-delta", "text": "a"}, DONE)
    assert type(outcome.error) is StreamTruncated


@each_dialect
@pytest.mark.parametrize("beside", [{}, {"choices": None}, chat(content="")], ids=str)
def test_an_error_in_base_resp(dialect, beside):
    *start, end = answer(dialect, "a")
    status = {"status_code": 1002, "status_msg": "too many"}
    fine = [payload | {"base_resp": {"status_code": 0, "status_msg": ""}} for payload in start]
    error = read(*fine, beside | {"base_resp": status}, end).error
    assert (type(error), str(error)) == (StreamFailed, "too many")
    assert read_whole(*fine, end).message.text == "a"


STREAM = body(*answer("chat", "é"))
OLLAMA = {"model": "m", "message": {"role": "assistant", "content": "a"}, "done": False}
BODIES = {
    "UTF-16": (STREAM.decode().encode("utf-16"), "not UTF-8"),
    "UTF-16 without a BOM": (STREAM.decode().encode("utf-16-be"), "not UTF-8"),
    "gzip": (gzip.compress(STREAM, mtime=0), "not UTF-8"),
    "Gemini's array": (json.dumps(answer("gemini", "a"), indent=1).encode(), "alt=sse"),
    "Gemini's array on a line": (json.dumps(answer("gemini", "a")).encode(), "alt=sse"),
    "a completion": (b'{"choices": [{"message": {"content": "a"}}]}', "not streamed"),
    "a message": (b'{"type": "message", "content": []}', "not streamed"),
    "a response": (b'{\n"object": "response",\n"error": null}\n', "not streamed"),
    "a content": (json.dumps(gemini({"text": "a"}, finish="STOP")).encode(), "not streamed"),
    "Ollama's chat": ((json.dumps(OLLAMA) + "\n").encode() * 2, "Ollama"),
    "Ollama's generate": (b'{"model":"m","response":"a","done":false}\n' * 2, "Ollama"),
    "chunks as lines": (STREAM.replace(b"data: ", b""), "NDJSON"),
    "no line breaks": (STREAM.replace(b"\n", b""), "blank line"),
    "escaped line breaks": (STREAM.replace(b"\n", rb"\n") + b"\n\n", "blank line"),
    "framed twice": (STREAM.replace(b"data: ", b"data: data: "), "framed twice"),
    "base_resp": (b'{"base_resp": {"status_code": 1, "status_msg": "bad key"}}', "bad key"),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_body_that_is_no_event_stream_is_named(name):
    data, words = BODIES[name]
    assert words in str(read(data).error)


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: b"data:x\n" * 1_000_000 + b"\n", EventTooLarge, "250,000 lines"),
        (
            lambda: b'data: {"choices":[%s{}]}\n\n' % (b'{"delta":{}},' * 600_000),
            EventTooLarge,
            "500,000 objects",
        ),
    ],
    ids=["lines", "objects"],
)
def test_an_event_that_would_take_many_times_its_size_is_refused(make, kind, words):
    data = make()
    tracemalloc.start()
    try:
        error = read_chunks([data]).error
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (type(error), words in str(error)) == (kind, True)
    assert peak < 6 * len(data)


def test_brackets_in_text_do_not_count_as_objects():
    text = '{"[' * 400_000
    assert read_chunks([body(chat("stop", content=text))]).message.text == text


def test_too_many_choices_are_refused():
    error = read_chunks([body({"choices": [{"index": index} for index in range(1025)]})]).error
    assert (type(error), "1,024 choices" in str(error)) == (InvalidPayload, True)


def test_a_name_in_many_pieces():
    pieces = [f"{number}_" for number in range(5000)]
    chunks = [chat(tool_calls=[{"index": 0, "function": {"name": piece}}]) for piece in pieces]
    [call] = read_chunks([body(*chunks, DONE)]).message.tool_calls
    assert call == llm.ToolCall("", "".join(pieces), "")
