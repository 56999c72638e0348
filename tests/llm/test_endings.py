"""How streams of every dialect fail and stop short."""

import json

import pytest

from midstream import (
    EventTooLarge,
    InvalidPayload,
    InvalidUtf8,
    StreamEnded,
    StreamFailed,
    StreamTruncated,
    llm,
)
from tests.llm.streams import DIALECTS, DONE, answer, body, chat, read, read_chunks, read_whole

each_dialect = pytest.mark.parametrize("dialect", DIALECTS)
ERRORS = [
    b'data: {"error": {"message": "it broke", "code": 500}}\n\n',
    b'data: {"error": "it broke"}\n\n',
    b'data: {"object": "error", "message": "it broke"}\n\n',
    b'data: {"detail": "it broke"}\n\n',
    b'data: [{"error": {"message": "it broke"}}]\n\n',
    b'data: {"type": "error", "message": "it broke", "code": null}\n\n',
    b'event: error\ndata: {"type": "error", "error": {"type": "x", "message": "it broke"}}\n\n',
    b'id: ms_0:7\nevent: error\ndata: {"error": {"type": "x", "message": "it broke"}}\n\n: end\n',
    b"event: error\ndata: it broke\n\n",
    b'event: error\ndata: "it broke"\n\n',
    b'error: {"code": 400, "message": "it broke"}\n\n',
    b"error: it broke\n\n",
    b'{\n  "error": {\n    "code": 503,\n    "message": "it broke"\n  }\n}\n\n',
]


@each_dialect
@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("place", ["first", "then the end", "last", "last, no newline"])
def test_a_reported_error_fails_the_stream(dialect, error, place):
    *start, end = answer(dialect, "a")
    payloads = {
        "first": [error, *start, end],
        "then the end": [*start, error, end, DONE],
        "last": [*start, error],
        "last, no newline": [*start, error.rstrip()],
    }[place]
    outcome = read(*payloads)
    assert (type(outcome.error), str(outcome.error)) == (StreamFailed, "it broke")
    assert (outcome.message.text, outcome.message.error) == ("a", "it broke")
    assert outcome.message.metadata.stop_reason == "error"
    assert outcome.of(llm.ResponseError) == [llm.ResponseError("it broke")]
    assert not outcome.of(llm.ResponseCompleted | llm.ResponseIncomplete)


@pytest.mark.parametrize("dialect", [None, *DIALECTS])
@pytest.mark.parametrize("error", ERRORS)
def test_an_error_may_be_all_that_comes(dialect, error):
    outcome = read(error, dialect=dialect)
    assert (type(outcome.error), outcome.message.error) == (StreamFailed, "it broke")


def test_an_error_line_beside_data_is_not_missed():
    both = body(chat(content="b"))[:-1] + b"error: it broke\n\n"
    outcome = read(chat(content="a"), both, DONE)
    assert (outcome.message.text, str(outcome.error)) == ("ab", "it broke")


def test_an_error_without_words_is_quoted():
    assert '{"error": {"code": 429}}' in str(read({"error": {"code": 429}}).error)


def test_garbage_after_an_error_does_not_hide_it():
    assert str(read(ERRORS[0], b"data: <html>\n\n", b"data: {").error) == "it broke"


@each_dialect
def test_an_answer_about_errors_is_not_one(dialect):
    text = 'event: error\n\nerror: {"error": {"message": "no"}}\n\ndata: [DONE]\n\n'
    assert read_whole(*answer(dialect, text)).message.text == text


@each_dialect
def test_every_proper_prefix_is_truncated(dialect):
    # Anthropic's stop reason would end the stream as well as its last event does.
    payloads = [p for p in answer(dialect, "a", "é🙂") if p.get("type") != "message_delta"]
    data = body(*payloads).replace(b"\\u00e9", "é".encode()).rstrip()
    for end in range(len(data)):
        outcome = read_chunks([data[:end]])
        assert type(outcome.error) is StreamTruncated
        assert "aé🙂".startswith(outcome.message.text)
        assert not outcome.of(llm.ResponseCompleted)
    assert read_chunks([data]).error is None


@pytest.mark.parametrize("dialect", [None, *DIALECTS])
@pytest.mark.parametrize(
    ("data", "quoted"),
    [
        (b"", "empty"),
        (b"\n\n", "empty"),
        (DONE, "[DONE]"),
        (b": keep-alive\n: end\n", "keep-alive"),
        (b"upstream connect error", "upstream connect error"),
        (b"<html>\n\n<h1>502 Bad Gateway</h1>\n", "502 Bad Gateway"),
        (b'{"object": "chat.completion", "choices": []}', "chat.completion"),
        (b'data: {"weather": "fine"}\n\n' + DONE, "weather"),
        (b"\x1f\x8b\x08\x00", "\\x1f"),
    ],
)
def test_a_body_without_an_answer_is_never_a_success(dialect, data, quoted):
    error = read(data, dialect=dialect).error
    assert type(error) is StreamTruncated
    assert quoted in str(error)


@pytest.mark.parametrize(
    "value",
    [
        {"error": {"message": "bad key", "type": "auth"}},
        {"error": "Unauthorized", "message": "bad key"},
        {"message": "bad key"},
        {"detail": [{"msg": "bad key"}]},
        {"errors": [{"message": "bad key"}]},
        [{"error": {"message": "bad key"}}],
    ],
    ids=str,
)
def test_a_json_error_body_gives_its_message(value):
    error = read(json.dumps(value, indent=2).encode()).error
    assert (type(error), str(error)) == (StreamFailed, "bad key")


def test_a_quote_is_short_and_safe_to_print():
    text = str(read_chunks([b"\x1b[2J\xc2\x9b\r\nx" * 100_000]).error)
    assert text.isprintable()
    assert len(text) < 2000


def test_a_stream_of_another_dialect_than_the_one_named_is_quoted():
    error = read(*answer("anthropic", "a"), DONE, dialect="chat").error
    assert type(error) is StreamTruncated
    assert "message_start" in str(error)


@each_dialect
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (b'data: {"a": \n\n', InvalidPayload),
        (b"data: 42\n\n", InvalidPayload),
        (b"data: " + b"[" * 1500 + b"]" * 1500 + b"\n\n", InvalidPayload),
        (b'data: {"a": "\xff"}\n\n', InvalidUtf8),
        (b'data: {"a": "' + b"x" * 5000 + b'"}\n\n', EventTooLarge),
    ],
    ids=["malformed", "no object", "deep", "not UTF-8", "too large"],
)
def test_a_fault_keeps_what_came_before_and_the_reader_stays_failed(dialect, fault, kind):
    *start, end = answer(dialect, "a")
    reader = llm.Reader(max_event_bytes=4000)
    with pytest.raises(kind) as raised:
        reader.push(body(*start, fault, end))
    for again in (lambda: reader.push(body(end)), reader.finish):
        with pytest.raises(kind) as repeated:
            again()
        assert repeated.value.events == []
    assert llm.OutputTextDelta("a") in raised.value.events
    assert reader.message.text == "a"
    assert type(read(*start, fault, end, max_event_bytes=4000).error) is kind


def test_the_error_of_finish_carries_the_last_events():
    reader = llm.Reader()
    assert reader.push(body(chat(content="a")).rstrip()) == []
    with pytest.raises(StreamTruncated) as raised:
        reader.finish()
    assert raised.value.events == [llm.ResponseCreated("c1"), llm.OutputTextDelta("a")]


def test_nothing_can_be_pushed_after_finish():
    reader = llm.Reader()
    reader.push(body(*answer("chat", "a")))
    reader.finish()
    with pytest.raises(StreamEnded):
        reader.push(body(chat(content="b")))
    assert (reader.finish(), reader.message.text) == ([], "a")
