import json

import pytest

from midstream import InvalidPayload, StreamTruncated, llm
from tests.llm.streams import gemini, read, read_whole

STOP = gemini({"text": ""}, finish="STOP")
OPEN = gemini({"functionCall": {"name": "f", "willContinue": True}})


def piece(path, **value):
    call = {"partialArgs": [{"jsonPath": path, **value}], "willContinue": True}
    return gemini({"functionCall": call})


def test_an_ordinary_answer():
    usage = {"candidatesTokenCount": 2, "cachedContentTokenCount": 3, "thoughtsTokenCount": 4}
    outcome = read_whole(
        gemini({"text": "Hm", "thought": True}) | {"usageMetadata": {"promptTokenCount": 5}},
        gemini({"text": "Hi"}, {"functionCall": {"id": "a", "name": "f", "args": {"x": "é"}}}),
        STOP | {"usageMetadata": usage},
    )
    assert outcome.events == [
        llm.ResponseCreated("g1"),
        llm.ReasoningDelta("Hm"),
        llm.OutputTextDelta("Hi"),
        llm.FunctionCallStarted("a", "f"),
        llm.FunctionCallArgumentsDelta('{"x":"é"}'),
        llm.FunctionCallArgumentsDone('{"x":"é"}'),
        llm.ResponseCompleted(llm.InferenceMetadata("g1", "m", "tool_use", "STOP", 5, 2, 3, 4)),
    ]


def test_signatures_and_other_parts_are_carried_over_in_their_places():
    code = {"executableCode": {"code": "1"}}
    signed_text = {"text": "", "thoughtSignature": "T"}
    call = {"functionCall": {"name": "f"}, "thoughtSignature": "S"}
    chunk = gemini({"text": "Hi"}, code, call, signed_text, finish="STOP")
    outcome = read_whole(chunk)
    assert outcome.message.carry_over == [
        llm.CarryOver(code, 2, 0),
        llm.CarryOver({"thoughtSignature": "S"}, 2, 0, on_call=True),
        llm.CarryOver(signed_text, 2, 1),
    ]
    assert (outcome.calls, outcome.raw) == ([("", "f", "{}")], [chunk])


def test_streamed_arguments_are_put_together():
    outcome = read_whole(
        OPEN,
        piece("$.a[0].s", stringValue="x\ud83d", willContinue=True),
        piece("$.n", numberValue=0),
        piece("$.a[0].s", stringValue="\ude42"),
        piece("$.a[2]", boolValue=False),
        piece("$['odd.\\'key\"']", nullValue="NULL_VALUE"),
        piece('$["é"][0][0]', nullValue=None),
        gemini({"functionCall": {}}),
        OPEN,
        piece("$.s", stringValue=""),
        STOP,
    )
    assert [json.loads(call.arguments) for call in outcome.message.tool_calls] == [
        {"a": [{"s": "x🙂"}, None, False], "n": 0, "odd.'key\"": None, "é": [[None]]},
        {"s": ""},
    ]


def test_a_call_that_a_limit_cut_off_is_not_done():
    outcome = read_whole(OPEN, piece("$.s", stringValue="ab"), gemini(finish="MAX_TOKENS"))
    assert outcome.message.tool_calls == [llm.ToolCall("", "f", '{"s":"ab"}', done=False)]


def test_streamed_arguments_can_be_read_before_they_are_whole():
    [call] = read(OPEN, piece("$.s", stringValue="ab", willContinue=True)).message.tool_calls
    assert (call.partial_arguments(), call.done) == ({"s": "ab"}, False)


@pytest.mark.parametrize(
    "path", ["$", "", "$[0]", "$.s.t", "$.a[*]", "$.a[999999999]", "$" + ".a" * 101, "$..a"]
)
def test_a_path_that_cannot_be_followed_is_an_error(path):
    outcome = read(OPEN, piece("$.s", stringValue="x"), piece(path, numberValue=1), STOP)
    assert type(outcome.error) is InvalidPayload
    assert "path" in str(outcome.error)


def test_a_finish_reason_holds_only_until_more_content_comes():
    chunks = [gemini({"text": "a"}, finish="STOP"), gemini({"text": "b"})]
    assert type(read(*chunks).error) is StreamTruncated
    outcome = read_whole(*chunks, STOP, gemini({"text": ""}), {"usageMetadata": {"x": 1}})
    assert outcome.message.text == "ab"
    assert len(outcome.of(llm.ResponseCompleted)) == 1


def test_several_candidates_are_kept_apart_and_all_must_finish():
    chunks = [gemini({"text": "B"}, index=1), gemini({"text": "A"}, finish="STOP")]
    assert type(read(*chunks).error) is StreamTruncated
    outcome = read_whole(*chunks, gemini(index=1, finish="STOP"))
    assert [message.text for message in outcome.messages] == ["A", "B"]


def test_a_blocked_prompt():
    last = read_whole({"promptFeedback": {"blockReason": "OTHER"}}).events[-1]
    assert last == llm.ResponseIncomplete(
        llm.InferenceMetadata(None, None, "content_filter", "OTHER")
    )


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        ("STOP", "stop"),
        ("MAX_TOKENS", "length"),
        ("RECITATION", "content_filter"),
        ("ESCALATION", "content_filter"),
        ("PUP_LIMITED_DISABLED", "content_filter"),
        ("MALFORMED_FUNCTION_CALL", "error"),
        ("OTHER", "other"),
    ],
)
def test_stop_reasons(sent, reason):
    chunk = {"candidates": [{"finishReason": sent}]}
    assert read_whole(chunk).message.metadata.stop_reason == reason


def test_an_unspecified_finish_reason_is_none():
    assert type(read(gemini(finish="FINISH_REASON_UNSPECIFIED")).error) is StreamTruncated


def test_a_stop_beside_code_that_is_yet_to_run_is_not_the_end():
    code = gemini({"text": "a"}, {"executableCode": {"code": "1"}}, finish="STOP")
    assert type(read(code).error) is StreamTruncated
    rest = gemini({"codeExecutionResult": {"output": "1"}}), gemini({"text": "b"}, finish="STOP")
    assert read_whole(code, *rest).message.text == "ab"
    read_whole(gemini({"executableCode": {"code": "1"}}, finish="MAX_TOKENS"))
