import json

import pytest

from midstream import InvalidPayload, StreamFailed, llm
from tests.llm.streams import RESPONSE_START, chat, response, response_ending

USAGE = {"prompt_tokens": 5, "completion_tokens": 2}


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (chat(content="Hi"), llm.ContentChunk("Hi")),
        (chat("stop", content=[{"type": "text", "text": "Hi"}]), llm.ContentChunk("Hi")),
        (chat(content="Hi") | {"usage": USAGE}, llm.ContentChunk("Hi", llm.UsageChunk(5, 2))),
        (chat(content="\ud83d"), llm.ContentChunk("\ufffd")),
        ({"choices": [], "usage": USAGE}, llm.UsageChunk(5, 2)),
        ({"usage": USAGE}, llm.UsageChunk(5, 2)),
        (chat(role="assistant", content=""), None),
        (chat("stop") | {"usage": None}, None),
        (chat(tool_calls=[{"index": 0, "id": "a"}]), None),
        ({}, None),
    ],
)
def test_parse_chat_line(payload, expected):
    assert llm.parse_chat_line(json.dumps(payload)) == expected
    assert llm.parse_chat_line(json.dumps(payload).encode()) == expected


def test_parse_chat_line_on_done_and_on_empty_data():
    assert llm.parse_chat_line("[DONE]") == llm.parse_chat_line(" [DONE]\n") == llm.StreamDone()
    assert llm.parse_chat_line("") is None


@pytest.mark.parametrize("data", ['{"choices": [', "hello", "[1]", '{"choices": 3}'])
def test_parse_chat_line_on_malformed_data(data):
    with pytest.raises(InvalidPayload):
        llm.parse_chat_line(data)


@pytest.mark.parametrize("rest", [{}, chat(content="a")])
def test_parse_chat_line_on_an_error(rest):
    with pytest.raises(StreamFailed, match=r"^no quota$"):
        llm.parse_chat_line(json.dumps(rest | {"error": {"message": "no quota"}}))


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (RESPONSE_START, llm.ResponseCreated("r1")),
        (response("output_text.delta", delta="a"), llm.OutputTextDelta("a")),
        (response("refusal.delta", delta="a"), llm.RefusalDelta("a")),
        (response("reasoning_summary_text.delta", delta="a"), llm.ReasoningDelta("a")),
        (
            response(
                "output_item.added", item={"type": "function_call", "call_id": "a", "name": "f"}
            ),
            llm.FunctionCallStarted("a", "f"),
        ),
        (
            response("function_call_arguments.delta", delta="{", output_index=2),
            llm.FunctionCallArgumentsDelta("{", call=2),
        ),
        (
            response("function_call_arguments.done", arguments="{}"),
            llm.FunctionCallArgumentsDone("{}"),
        ),
        (
            response_ending(usage={"input_tokens": 5, "output_tokens": 2}),
            llm.ResponseCompleted(llm.InferenceMetadata("r1", "m", "stop", "completed", 5, 2)),
        ),
        (
            response_ending(output=[{"type": "function_call"}]),
            llm.ResponseCompleted(llm.InferenceMetadata("r1", "m", "tool_use", "completed")),
        ),
        (
            response_ending("incomplete", incomplete_details={"reason": "max_output_tokens"}),
            llm.ResponseIncomplete(llm.InferenceMetadata("r1", "m", "length", "incomplete")),
        ),
        (response_ending("failed", error={"message": "no"}), llm.ResponseFailed("no")),
        ({"type": "error", "message": "no"}, llm.ResponseError("no")),
        ({"type": "error", "error": {"message": "no"}}, llm.ResponseError("no")),
    ],
)
def test_parse_responses_event(payload, expected):
    assert llm.parse_responses_event(json.dumps(payload)) == expected


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        ('{"type": "response.in_progress"}', "response.in_progress"),
        ('{"type": "response.output_text.delta", "delta": 5}', "response.output_text.delta"),
        *((data, None) for data in ("", "[DONE]", "{", "null", "[]", '{"type": []}', "\ud83d")),
        pytest.param("[" * 100_000, None, id="deep"),
    ],
    ids=ascii,
)
def test_parse_responses_event_never_raises(data, kind):
    assert llm.parse_responses_event(data) == llm.OtherResponseEvent(data, kind)
