"""The check that passes a stream on gives the reader's verdict after every frame."""

import json
import tracemalloc

import pytest
from hypothesis import given

from midstream import InvalidPayload, StreamFailed
from midstream.llm.checking import AnswerCheck, dialect_by_signature
from midstream.sse.framing import Framer
from tests.llm.streams import DIALECTS, DONE, answer, body, chat, frame, read_chunks
from tests.llm.test_damaged_streams import DAMAGES, delta_of
from tests.llm.test_finished_calls import disorderly_streams

each_dialect = pytest.mark.parametrize("dialect", DIALECTS)


def assert_agrees(dialect, data):
    check, seen = AnswerCheck(dialect), b""
    for one in Framer().push(data + b"\n\n"):
        check.see(one)
        seen += one + b"\n\n"
        error = read_chunks([seen], dialect=dialect).error
        assert check.whole == (error is None)
        assert check.unreadable == (str(error) if type(error) is InvalidPayload else None)
        if type(error) is StreamFailed:
            assert check.error == str(error)
    return check


@each_dialect
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_streams(dialect, damage):
    check = assert_agrees(dialect, DAMAGES[damage](body(*answer(dialect, "a", "b"))))
    assert (check.whole, check.model) == (True, "m")


@each_dialect
@pytest.mark.parametrize("fault", [{"error": "no"}, b"data: {\n\n", b"event: error\ndata: no\n\n"])
def test_faults(dialect, fault):
    *start, end = answer(dialect, "a")
    assert not assert_agrees(dialect, body(*start, fault, end)).whole


@given(disorderly_streams())
def test_disorderly_calls(stream):
    assert_agrees(stream[0], body(*stream[1]))


@each_dialect
def test_over_is_true_only_of_an_end_mark(dialect):
    check, marks = AnswerCheck(dialect), []
    for payload in [*answer(dialect, "a"), DONE, b": ping\n\n"]:
        check.see(frame(payload).rstrip())
        marks.append(check.over)
    assert marks[-3:] == [dialect not in ("chat", "gemini"), True, False]
    assert not any(marks[:-3])


@each_dialect
def test_the_text_is_not_kept(dialect):
    check, delta = AnswerCheck(dialect), frame(delta_of(dialect, "x" * 1000)).rstrip()
    for payload in answer(dialect, "a")[:2]:
        check.see(frame(payload).rstrip())
    tracemalloc.start()
    try:
        for _ in range(500):
            check.see(delta)
        assert tracemalloc.get_traced_memory()[1] < 50_000
    finally:
        tracemalloc.stop()


@each_dialect
def test_a_dialect_is_known_by_its_signature(dialect):
    found = [dialect_by_signature(json.dumps(p).encode()) for p in answer(dialect, "a")]
    assert set(found) - {None} == {dialect}


@pytest.mark.parametrize(
    "value",
    [
        {"question": "?", "choices": ["a", "b"]},
        {"choices": [{"text": "a", "delta": {"votes": 1}}]},
        {"candidates": [{"name": "a", "content": "b"}]},
        {"type": "message_start"},
        {"type": "response.created"},
        chat(role="assistant", content=""),
        [],
    ],
    ids=str,
)
def test_look_alikes_have_no_signature(value):
    assert dialect_by_signature(json.dumps(value).encode()) is None
