"""Any kind of stream, folded into parts, facts and a verdict."""

import pytest

from midstream import llm
from midstream.formats.answers import AnswerFold, Role, describe
from tests.a2a.streams import chunk, status, stream, task
from tests.llm import streams
from tests.llm.streams import DONE, body, cut

AI_SDK = [
    {"type": "start", "messageId": "r"},
    {"type": "data-note", "data": {}},
    {"type": "reasoning-delta", "id": "0", "delta": "Hm"},
    {"type": "text-delta", "id": "1", "delta": "Hi"},
    {"type": "text-delta", "id": "1", "delta": "!"},
    {"type": "tool-input-start", "toolCallId": "c", "toolName": "look"},
    {"type": "tool-input-delta", "toolCallId": "c", "inputTextDelta": '{"a":'},
    {"type": "tool-input-available", "toolCallId": "c", "toolName": "look", "input": {"a": 1}},
    {"type": "finish", "finishReason": "tool-calls"},
]
AG_UI = [
    {"type": "RUN_STARTED", "threadId": "t", "runId": "r"},
    {"type": "TEXT_MESSAGE_START", "messageId": "u", "role": "user"},
    {"type": "TEXT_MESSAGE_CONTENT", "messageId": "u", "delta": "Hello?"},
    {"type": "REASONING_MESSAGE_CONTENT", "messageId": "0", "delta": "Hm"},
    {"type": "TEXT_MESSAGE_START", "messageId": "1", "role": "assistant"},
    {"type": "TEXT_MESSAGE_CONTENT", "messageId": "1", "delta": "Hi"},
    {"type": "TEXT_MESSAGE_CHUNK", "delta": "!"},
    {"type": "TOOL_CALL_START", "toolCallId": "c", "toolCallName": "look"},
    {"type": "TOOL_CALL_ARGS", "toolCallId": "c", "delta": '{"a":1}'},
    {"type": "TOOL_CALL_END", "toolCallId": "c"},
    {"type": "RUN_FINISHED", "threadId": "t", "runId": "r"},
]


def fold(data):
    """The fold, and its parts as `(role, name, text)`."""
    answer, parts = AnswerFold(), {}
    edits = [edit for piece in cut(data, 50) for edit in answer.push(piece)] + answer.finish()
    for edit in edits:
        role, name, text = parts.get((edit.role, edit.key), (edit.role, edit.name, ""))
        parts[role, edit.key] = role, name, edit.text if edit.replace else text + edit.text
    return answer, list(parts.values())


@pytest.mark.parametrize(("run", "kind"), [(AI_SDK, "ai-sdk"), (AG_UI, "ag-ui")])
def test_a_run_for_a_user_interface(run, kind):
    answer, parts = fold(body(*run))
    assert parts == [
        (Role.REASONING, "", "Hm"),
        (Role.TEXT, "", "Hi!"),
        (Role.CALL, "look", '{"a":1}'),
    ]
    [message] = answer.messages()
    assert (answer.error, answer.facts().kind, message.metadata.response_id) == (None, kind, "r")
    assert (message.text, message.tool_calls) == ("Hi!", [llm.ToolCall("c", "look", '{"a":1}')])
    assert not fold(body(*run[:-2]))[0].messages()[0].tool_calls[0].done


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (body(*AI_SDK[:-1]), "truncated: the stream stopped between events"),
        (body(*AI_SDK[:-1], {"type": "error", "errorText": "no"}, DONE), "the stream failed: no"),
        (body(*AI_SDK[:-1], {"type": "abort"}, DONE), "the stream failed: the run was aborted"),
        (body(*AG_UI[:-1], DONE), "truncated: "),
        (body(*AG_UI[:-1], {"type": "RUN_ERROR", "message": "no"}), "the stream failed: no"),
        (body(*AG_UI[:-1], {"error": {"message": "no"}}), "the stream failed: no"),
        (stream([task("WORKING"), chunk("a")]), "truncated: "),
        (stream([status("FAILED", "no")]), "the stream failed: the task ended as failed: no"),
    ],
)
def test_the_verdict(data, words):
    answer, _ = fold(data)
    assert answer.recognised
    assert describe(answer.error).startswith(words)


def test_an_apps_own_start_event_is_no_answer():
    answer, parts = fold(body({"type": "start"}, {"type": "progress"}, DONE))
    assert (answer.recognised, answer.whole, parts) == (False, False, [])


def test_an_agents_stream_is_known_behind_an_indent():
    data = stream([chunk("a"), status("COMPLETED")]).replace(b"data:", b"  data:")
    answer, parts = fold(data)
    assert (answer.error, answer.task.text, parts) == (None, "a", [(Role.ARTIFACT, "", "a")])


SEARCH = {"type": "web_search_call", "id": "w"}
HOSTED = {
    "responses": [
        streams.response("output_item.added", output_index=0, item=SEARCH),
        streams.response("output_item.done", output_index=0, item=SEARCH | {"action": {"q": 1}}),
    ],
    "anthropic": [
        streams.block_start(1, type="server_tool_use", id="w", name="web_search", input={}),
        streams.block_delta(1, "input_json", partial_json='{"q":'),
        streams.block_delta(1, "input_json", partial_json=" 1}"),
    ],
    "interactions": [
        streams.step("start", 1, **SEARCH),
        streams.step("delta", 1, type="web_search_call", arguments={"q": 1}),
    ],
    "chat": [streams.chat(executed_tools=[{"type": "web_search", "arguments": '{"q": 1}'}])],
}


@pytest.mark.parametrize("dialect", HOSTED)
def test_a_hosted_call_is_a_part(dialect):
    start, *rest = streams.answer(dialect, "a")
    _, parts = fold(body(start, *HOSTED[dialect], *rest))
    assert parts == [(Role.HOSTED_CALL, "web_search", '{"q": 1}'), (Role.TEXT, "", "a")]


def test_code_that_gemini_runs_is_a_part():
    _, parts = fold(body(streams.gemini({"executableCode": {"code": "1 + 1"}})))
    assert parts == [(Role.HOSTED_CALL, "code_execution", "1 + 1")]
