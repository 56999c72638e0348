import pytest

from midstream import InvalidPayload, StreamFailed, StreamTruncated, llm
from tests.llm.streams import (
    DONE,
    block_delta,
    block_start,
    block_stop,
    message_ending,
    message_start,
    read,
    read_whole,
)

TOOL = {"type": "tool_use", "id": "a", "name": "f", "input": {}}


def test_an_ordinary_answer():
    usage = {"input_tokens": 5, "output_tokens": 1, "cache_read_input_tokens": 3}
    details = {"thinking_tokens": 4}
    outcome = read_whole(
        message_start(usage=usage),
        {"type": "ping"},
        block_start(0, type="thinking", thinking="", signature=""),
        block_delta(0, "thinking", thinking="Hm"),
        block_delta(0, "signature", signature="S"),
        block_stop(0),
        block_start(1, type="text", text=""),
        block_delta(1, "text", text="Hi"),
        block_stop(1),
        block_start(2, **TOOL),
        block_delta(2, "input_json", partial_json=""),
        block_delta(2, "input_json", partial_json='{"x": 1}'),
        block_stop(2),
        *message_ending(
            "tool_use", input_tokens=None, output_tokens=9, output_tokens_details=details
        ),
        DONE,
    )
    assert outcome.events == [
        llm.ResponseCreated("a1"),
        llm.ReasoningDelta("Hm"),
        llm.OutputTextDelta("Hi"),
        llm.FunctionCallStarted("a", "f"),
        llm.FunctionCallArgumentsDelta('{"x": 1}'),
        llm.FunctionCallArgumentsDone('{"x": 1}'),
        llm.ResponseCompleted(llm.InferenceMetadata("a1", "m", "tool_use", "tool_use", 5, 9, 3, 4)),
    ]
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "S"}
    assert outcome.message.carry_over == [llm.CarryOver(thinking)]


def test_a_call_without_deltas_has_its_initial_input():
    blocks = block_start(0, **TOOL), block_stop(0), block_start(1, **TOOL | {"input": {"é": 1}})
    outcome = read_whole(message_start(), *blocks, *message_ending())
    assert outcome.calls == [("a", "f", "{}"), ("a", "f", '{"é":1}')]


def test_blocks_in_the_opening_message_count():
    start = message_start(content=[{"type": "text", "text": "Hi"}, TOOL], stop_reason="tool_use")
    outcome = read_whole(start, {"type": "message_stop"})
    assert (outcome.message.text, outcome.calls) == ("Hi", [("a", "f", "{}")])
    assert outcome.message.metadata.provider_stop_reason == "tool_use"


def test_other_blocks_are_raw_data_and_are_carried_over_whole():
    search = TOOL | {"type": "server_tool_use"}
    redacted = {"type": "redacted_thinking", "data": "X"}
    outcome = read_whole(
        message_start(),
        block_start(0, **redacted),
        block_start(1, type="text", text="Hi"),
        citation := block_delta(1, "citations", citation={"url": "u"}),
        block_start(2, **search),
        block_delta(2, "input_json", partial_json='{"q"'),
        block_delta(2, "input_json", partial_json=":1}"),
        block_stop(2),
        block_start(3, type="compaction", content=None),
        block_delta(3, "compaction", content="So far"),
        new := {"type": "something_new", "delta": "x", "index": []},
        *message_ending(),
    )
    assert outcome.calls == []
    assert citation in outcome.raw
    assert new in outcome.raw
    assert outcome.message.carry_over == [
        llm.CarryOver(redacted),
        llm.CarryOver(search | {"input": {"q": 1}}, text_offset=2),
        llm.CarryOver({"type": "compaction", "content": "So far"}, text_offset=2),
    ]


def test_blocks_that_the_provider_withdraws():
    outcome = read_whole(
        message_start(),
        block_start(0, type="thinking", thinking="Hm"),
        block_stop(0, incomplete=True),
        block_start(0, **TOOL),
        block_delta(0, "input_json", partial_json='{"x"'),
        block_stop(0, incomplete=True),
        block_start(0, type="fallback", to={"model": "another"}),
        *message_ending(),
    )
    assert outcome.message.tool_calls == [llm.ToolCall("a", "f", '{"x"', done=False)]
    assert not outcome.of(llm.FunctionCallArgumentsDone)
    assert [piece.data["type"] for piece in outcome.message.carry_over] == ["fallback"]
    assert outcome.message.metadata.response_model == "another"


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        ("end_turn", "stop"),
        ("stop_sequence", "stop"),
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("refusal", "content_filter"),
        ("pause_turn", "other"),
    ],
)
def test_stop_reasons(sent, reason):
    metadata = read_whole(message_start(), *message_ending(sent)).message.metadata
    assert (metadata.stop_reason, metadata.provider_stop_reason) == (reason, sent)


def test_an_error_inside_message_delta_fails_the_stream():
    delta, stop = message_ending("error")
    outcome = read(message_start(), delta | {"error": {"message": "it broke"}}, stop)
    assert (type(outcome.error), outcome.message.error) == (StreamFailed, "it broke")


def test_message_stop_or_a_stop_reason_ends_the_stream():
    delta, stop = message_ending()
    assert type(read_whole(message_start(), delta).events[-1]) is llm.ResponseCompleted
    assert type(read(message_start(), delta, b'data: {"type": "mess').error) is StreamTruncated
    assert type(read(message_start(), message_ending(None)[0], DONE).error) is StreamTruncated
    assert type(read(message_start(), delta, stop, message_start()).error) is StreamTruncated


def test_an_answer_that_starts_again_is_not_joined_to_the_first():
    first = message_start(), block_start(0, **TOOL), block_delta(0, "input_json", partial_json="{")
    outcome = read(*first, message_start(id="a2"), block_start(0, **TOOL), *message_ending())
    assert type(outcome.error) is InvalidPayload
    assert "another answer" in str(outcome.error)
    assert outcome.message.tool_calls == [llm.ToolCall("a", "f", "{", done=False)]


def test_a_start_that_repeats_or_follows_no_open_answer_is_read():
    text = block_start(0, type="text", text="a"), block_stop(0)
    first = message_start(id="a0"), message_start(), *text, message_start(), *message_ending()
    assert read_whole(*first, message_start(id="a2"), *text, *message_ending()).message.text == "aa"


def test_an_error_beside_plain_text_fails_the_stream():
    failing = block_delta(0, "text", text="a") | {"error": {"message": "limit"}}
    outcome = read(message_start(), block_start(0, type="text"), failing, *message_ending())
    assert type(outcome.error) is StreamFailed
    assert (str(outcome.error), outcome.message.text) == ("limit", "a")
