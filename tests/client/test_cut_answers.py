"""Straight at a provider, an answer that stops half way raises, and a whole one is untouched."""

import json

import anthropic
import httpx2
import openai
import pytest

from midstream import StreamTruncated
from midstream.client import AnswerTruncated, AsyncClient, Client
from tests.client.scripted import CUT, sse
from tests.support.environment import shared
from tests.support.models import CALLERS, FRAMES, TEXT, WORDS, chat_frames, frame

CONNECTION_ERRORS = (openai.APIConnectionError, anthropic.APIConnectionError)
OPENING = b"".join(chat_frames(WORDS)[:3])
DONE = b"data: [DONE]\n\n"
CALL = {"index": 0, "id": "c", "function": {"name": "pay", "arguments": '{"amount": 1'}}
HALF_A_CALL = frame({"choices": [{"index": 0, "delta": {"tool_calls": [CALL]}}]})


@pytest.fixture(params=["sync", "async"])
def ask(request):
    async def ask(caller, *chunks, **options):
        options["transport"] = httpx2.MockTransport(lambda request: sse(*chunks))
        if request.param == "async":
            return await caller.acall("http://model.test", AsyncClient(**options))
        return caller.call("http://model.test", Client(**options))

    return ask


def pieces(body, size):
    return [body[at : at + size] for at in range(0, len(body), size)]


@pytest.mark.parametrize("caller", CALLERS, ids=repr)
async def test_an_sdk_raises_at_a_clean_end_in_mid_answer(ask, caller):
    frames = FRAMES[caller.path](WORDS)
    assert caller.text(await ask(caller, *frames)) == TEXT
    for last in b"", frames[9][:4], frames[9][:-9]:
        with pytest.raises(CONNECTION_ERRORS) as caught:
            await ask(caller, *frames[:9], last)
        assert isinstance(caught.value.__cause__, StreamTruncated)


@pytest.mark.parametrize("caller", CALLERS, ids=repr)
@pytest.mark.parametrize("line", [0, -1])
async def test_an_sdk_raises_at_an_event_that_it_would_skip(ask, caller, line):
    frames = FRAMES[caller.path](WORDS)
    damaged = frames[9].strip().split(b"\n")[line]
    indented = frames[9].replace(damaged, b" " + damaged)
    with pytest.raises(CONNECTION_ERRORS) as caught:
        await ask(caller, *frames[:9], indented, *frames[10:])
    assert "an event is damaged" in str(caught.value.__cause__)


async def test_the_check_can_be_turned_off(ask):
    assert len(await ask(CALLERS[0], OPENING, check_endings=False)) == 3


async def test_an_sdk_raises_when_a_gateway_ends_half_a_tool_call(ask):
    with pytest.raises(openai.APIConnectionError):
        await ask(CALLERS[0], OPENING + HALF_A_CALL + DONE)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("size", [1, 7, 100, 10_000])
def test_all_before_a_false_end_mark_is_delivered(drive, newline, size):
    body = (OPENING + HALF_A_CALL + DONE + DONE).replace(b"\n", newline)
    outcome = drive.body(sse(*pieces(body, size)))
    delivered = outcome.body.replace(b"\r\n", b"\n")
    assert isinstance(outcome.error, AnswerTruncated)
    assert delivered.startswith(OPENING + HALF_A_CALL)
    assert DONE not in delivered


@pytest.mark.parametrize("caller", CALLERS[::2], ids=repr)
@pytest.mark.parametrize(
    "body", [b'{"error": {"message": "no credit"}}', b"no credit\n", b"error: no credit\n\n" + DONE]
)
async def test_a_body_without_events_raises_with_its_words(ask, caller, body):
    with pytest.raises(CONNECTION_ERRORS) as caught:
        await ask(caller, body)
    assert "no credit" in str(caught.value.__cause__)


def test_an_error_line_in_an_answer_is_not_hidden_by_the_end_mark(drive):
    outcome = drive.body(sse(OPENING + b"error: out of memory\n\n" + DONE))
    assert outcome.body.startswith(OPENING)
    assert DONE not in outcome.body
    assert "out of memory" in str(outcome.error)


@pytest.mark.parametrize("body", [b"", b": hi\n", b"data: a\r\rerror: mine\n\nnote\n\n" + DONE])
def test_a_stream_of_no_known_kind_is_not_judged(drive, body):
    outcome = drive.body(sse(body))
    assert (outcome.error, outcome.body) == (None, body)


def test_a_broken_connection_keeps_its_own_error(drive):
    outcome = drive.body(sse(OPENING, CUT))
    assert (outcome.body, outcome.error) == (OPENING, CUT)


@pytest.mark.parametrize(
    ("request_", "raises"), [({}, True), ({"json": {}}, True), ({"last_event_id": "7"}, False)]
)
def test_events_are_judged_if_read_from_their_start(drive, request_, raises):
    outcome = drive.events(sse(OPENING), **request_)
    assert (len(outcome.items), isinstance(outcome.error, AnswerTruncated)) == (3, raises)


@pytest.mark.parametrize("folder", ["chat", "responses", "anthropic", "gemini"])
def test_every_whole_recording_passes_byte_for_byte(folder):
    bodies = [
        path.read_bytes()
        for path in sorted(shared(f"recordings/{folder}").glob("*.sse"))
        if json.loads(path.with_suffix(".json").read_bytes())["ending"] == "complete"
    ]
    assert bodies
    answers = (sse(*pieces(body, 997)) for body in bodies)
    with Client(transport=httpx2.MockTransport(lambda request: next(answers))) as client:
        for body in bodies:
            assert client.post(f"http://model.test/v1/{folder}").content == body
