"""From a source's bytes to the frames of a log."""

import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midstream.formats import Intake
from midstream.sse import Decoder
from tests.formats.streams import AI_SDK, DONE, WHOLE, body, chat, data, take

LINES = [b"data: a", b"data:", b"data", b"event: e", b"id: 1", b"retry: 5", b": c", b" data: b"]
LINES += [b"datum: x", b"", b"", b""]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.sampled_from(LINES)), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.integers(1, 9)
)
def test_a_plain_stream_keeps_the_standards_events_however_it_is_cut(lines, newline, size):
    sent = newline.join([b"data: first", b"", *lines, b"", b""])
    intake, frames = take(sent)
    assert intake.fault is None
    assert [(each.event, each.data) for each in Decoder().push(body(frames))] == [
        (each.event, each.data) for each in Decoder().push(sent)
    ]
    assert take([sent[at : at + size] for at in range(0, len(sent), size)])[1] == frames
    for blank_line in (b"\n\n", 2 * newline):
        assert take([part + blank_line for part in sent.split(blank_line)])[1] == frames


def test_only_names_data_and_retry_are_kept():
    chunks = [b"\xef\xbb\xbfdata: 0\n\n", b"retry: 30\n\n", b": hi\n\n", b"event: lone\n\n"]
    chunks += [b"data: 1\n\n", b"id: 9\nevent: e\n: c\nx: y\ndata: 2\n\n", bytearray(b"data: 3")]
    assert take(chunks)[1] == [b"data: 0", b"retry: 30\ndata: 1", b"event: e\ndata: 2", b"data: 3"]


@pytest.mark.parametrize(
    ("sent", "own_ids"),
    [
        (b": ping\n\nid: 1\n\n", None),
        (b"data: a\n\nid: 1\ndata: b\n\n", False),
        (b"id:\ndata: id: 1\n\n", False),
        (b"id: \0\ndata: a\n\n", False),
        (b"id: 1\n\ndata: a\n\n", True),
        (b"data: a\nid: 1", True),
    ],
)
def test_the_first_event_shows_whether_the_source_sets_ids(sent, own_ids):
    assert take(sent)[0].own_ids is own_ids


def test_the_tail_and_the_end_of_a_plain_stream():
    intake = Intake(max_event_bytes=99)
    intake.push(b"data: a\n\ndata: [DO")
    assert (intake.tail, intake.ended) == (b"data: [DO", False)
    intake.push(b"NE]\n\n")
    assert (intake.tail, intake.ended) == (b"", True)
    intake.push(b"data: more\n\n")
    assert not intake.ended


@pytest.mark.parametrize("together", [True, False])
def test_an_event_past_the_limit_fails_the_stream_after_those_before_it(together):
    chunks = [b"data: 1234\n\n", b"data: 12345\n\n", b"data: 1\n\n"]
    intake, frames = take(b"".join(chunks) if together else chunks, max_event_bytes=10)
    assert frames == [b"data: 1234"]
    assert intake.fault.message == "An event of the stream is larger than the server's limit."


@pytest.mark.parametrize("first", [b"data: a", chat(content="Hi")])
@pytest.mark.parametrize(
    "error",
    [
        b'error: {"message":"No room"}',
        b"error: No room",
        b': wait\n{\n  "error": {\n    "message": "No room"\n  }\n}',
    ],
)
def test_an_error_outside_an_event_fails_the_stream_at_once(first, error):
    intake = Intake(max_event_bytes=999)
    assert intake.push(body([first, error, DONE])) + intake.push(body([DONE])) == [first]
    assert intake.fault == take(body([first]) + error)[0].fault
    assert (intake.fault.type, intake.fault.message) == ("upstream_error", "No room")
    assert not intake.fault.logged


ANSWER = {"object": "chat.completion", "choices": [{"message": {"content": "Paris"}}]}


@pytest.mark.parametrize("format", [None, AI_SDK])
@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (b'{"error": {"message": "Bad key"}}', "Bad key"),
        (b'{"error":\n\n{"message": "Bad key"}}\n', "Bad key"),
        (b"Sorry: rate limited\r\n", "Sorry: rate limited"),
        (b": ping\n\n<html>\n\n<h1>Bad gateway</h1>\n\n", "Bad gateway"),
        (json.dumps(ANSWER, indent=1).encode(), "Paris"),
        (gzip.compress(b"data: a\n\n", mtime=0), "not UTF-8"),
    ],
)
def test_a_body_without_events_fails_in_its_own_words(sent, words, format):
    intake, frames = take(sent, format)
    assert (frames, intake.fault.type) == ([], "upstream_error")
    assert words in intake.fault.message


def test_the_upstreams_words_are_bounded():
    assert len(take(b"long words\n\n" * 9999)[0].fault.message) == 4096
    assert len(take(b"error: " + b"x" * 9999)[0].fault.message) == 4096


def test_a_gateways_last_words_explain_a_cut_answer():
    intake, _ = take(body([chat(content="Hi")]) + b"upstream reset\n")
    assert (intake.fault.type, intake.fault.message) == ("upstream_error", "upstream reset")


@pytest.mark.parametrize("sent", [b"", b"\n \n", b": ping\n\n", b"retry: 5\n\nevent: x\nid: 1\n\n"])
def test_a_plain_stream_may_be_empty(sent):
    intake, frames = take(sent)
    assert (frames, intake.fault) == ([], None)


@pytest.mark.parametrize("kind", WHOLE)
def test_an_indented_line_of_an_answer_is_repaired(kind):
    for place, frame in enumerate(WHOLE[kind]):
        sent = list(WHOLE[kind])
        sent[place] = frame.replace(b"data:", b" data:")
        intake, frames = take([each + b"\n\n" for each in sent])
        assert (frames, intake.fault) == (WHOLE[kind], None)


def test_an_answer_without_blank_lines_is_parted():
    intake, frames = take(b"\n".join(WHOLE["chat"]))
    assert (frames, intake.fault) == (WHOLE["chat"], None)


def test_an_apps_own_stream_is_not_repaired():
    two_lines = data({"a": 1}) + b"\n" + data({"a": 2})
    assert take(body([two_lines, b" " + data({"a": 3})]))[1] == [two_lines]


@pytest.mark.parametrize("first", [b"", body([chat(content="Hi")])], ids=["plain", "chat"])
@pytest.mark.parametrize("line", [b"data: x\n", b": x\n", b"data: x\n:\n"])
def test_an_event_of_short_lines_takes_a_few_times_its_size(first, line):
    sent = first + line * 260_000 + b"data: last\n\n"
    tracemalloc.start()
    try:
        _, frames = take(sent)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert frames[-1].endswith(b"data: last")
    assert peak < 6 * len(sent)


@pytest.mark.parametrize(("type", "fails"), [("stream_cancelled", True), ("wrong_guess", False)])
def test_a_plain_stream_that_ends_with_midstreams_own_error_has_failed(type, fails):
    error = json.dumps({"error": {"type": type, "message": "No."}}).encode()
    intake, frames = take(b"data: 1\n\nevent: error\ndata: %b\nid: s:1\n\n: end\n" % error)
    assert len(frames) == 2
    assert (intake.fault and (intake.fault.logged, intake.fault.cause)) == (
        (True, "No.") if fails else None
    )
