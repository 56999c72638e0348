import pytest

from midstream import StreamFailed, StreamTruncated, llm
from tests.llm.streams import DONE, RESPONSE_START, read, read_whole, response, response_ending

CALL = {"type": "function_call", "id": "i", "call_id": "a", "name": "f", "arguments": "{}"}


def item(stage, index, value):
    return response(f"output_item.{stage}", output_index=index, item=value)


def message(text):
    return {"type": "message", "content": [{"type": "output_text", "text": text}]}


def test_an_ordinary_answer():
    usage = {
        "input_tokens": 5,
        "output_tokens": 2,
        "input_tokens_details": {"cached_tokens": 3},
        "output_tokens_details": {"reasoning_tokens": 1},
    }
    outcome = read_whole(
        RESPONSE_START,
        response("reasoning_summary_text.delta", delta="a"),
        response("reasoning_text.delta", delta="b"),
        response("output_text.delta", delta="Hi"),
        response("refusal.delta", delta="No"),
        response_ending(usage=usage),
        DONE,
    )
    assert [event for event in outcome.events if type(event) is not llm.OtherResponseEvent] == [
        llm.ResponseCreated("r1"),
        llm.ReasoningDelta("a"),
        llm.ReasoningDelta("b"),
        llm.OutputTextDelta("Hi"),
        llm.RefusalDelta("No"),
        llm.ResponseCompleted(llm.InferenceMetadata("r1", "m", "stop", "completed", 5, 2, 3, 1)),
    ]


@pytest.mark.parametrize("key", ["output_index", "item_id"])
def test_interleaved_calls_are_told_apart_by_index_or_by_item_id(key):
    first, second = ({key: value} for value in {"output_index": (1, 2), "item_id": "ij"}[key])
    outcome = read_whole(
        item("added", 1, CALL | {"arguments": ""}),
        item("added", 2, CALL | {"id": "j", "call_id": "b", "arguments": ""}),
        response("function_call_arguments.delta", delta="[1", **first),
        response("function_call_arguments.delta", delta="[2]", **second),
        response("function_call_arguments.done", arguments="[1]", **first),
        response_ending(),
    )
    assert outcome.calls == [("a", "f", "[1]"), ("b", "f", "[2]")]
    assert outcome.message.metadata.stop_reason == "tool_use"


def test_the_finished_item_has_the_last_word():
    outcome = read(
        item("added", 0, CALL | {"id": "x", "call_id": "early"}),
        response("function_call_arguments.delta", output_index=0, item_id="y", delta="{ }"),
        item("done", 0, CALL),
        response_ending(output=[CALL]),
    )
    assert outcome.calls == [("a", "f", "{}")]


@pytest.mark.parametrize(
    "events",
    [
        [item("done", 0, CALL)],
        [item("added", 0, CALL), item("added", 0, CALL), item("done", 0, CALL)],
        [item("added", 0, CALL)],
        [item("done", 0, {"type": "reasoning"})],
        [],
    ],
    ids=["done", "added twice", "added", "another item", "nothing"],
)
def test_a_call_without_deltas_is_read_once(events):
    outcome = read_whole(RESPONSE_START, *events, response_ending(output=[CALL]))
    assert outcome.calls == [("a", "f", "{}")]


def test_calls_that_share_an_index_stay_two():
    calls = item("done", 0, CALL), item("done", 0, CALL | {"call_id": "b"})
    assert read_whole(*calls, response_ending()).calls == [("a", "f", "{}"), ("b", "f", "{}")]


@pytest.mark.parametrize("skipped", range(4))
def test_text_is_read_once_from_the_first_event_that_has_it(skipped):
    events = [
        response("output_text.delta", output_index=0, delta="Hi"),
        response("output_text.done", output_index=0, text="Hi"),
        item("done", 0, message("Hi")),
        response_ending(output=[message("Hi")]),
    ]
    assert read_whole(RESPONSE_START, *events[skipped:]).message.text == "Hi"


def test_an_item_without_deltas_after_one_with_them():
    outcome = read_whole(
        item("added", 0, message("")),
        response("output_text.delta", output_index=0, delta="a"),
        item("done", 0, message("a")),
        item("added", 1, message("")),
        item("done", 1, message("b")),
        response_ending(output=[message("a"), message("b")]),
    )
    assert outcome.message.text == "ab"


def test_reasoning_and_other_items_are_carried_over_in_order():
    reasoning = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "X"}
    search = {"type": "web_search_call", "id": "ws"}
    items = [reasoning, message("Hi"), CALL, search]
    events = [item("done", index, value) for index, value in enumerate(items)]
    assert read_whole(*events, response_ending(output=items)).message.carry_over == [
        llm.CarryOver(reasoning, 0, 0),
        llm.CarryOver(search, 2, 1),
    ]


@pytest.mark.parametrize(
    ("why", "reason"),
    [("max_output_tokens", "length"), ("content_filter", "content_filter"), (None, "other")],
)
def test_an_incomplete_response_is_a_whole_stream(why, reason):
    ending = response_ending("incomplete", incomplete_details={"reason": why})
    metadata = llm.InferenceMetadata("r1", "m", reason, "incomplete")
    assert read_whole(RESPONSE_START, ending).events[-1] == llm.ResponseIncomplete(metadata)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (response_ending("failed", error={"message": "no quota"}), "no quota"),
        (response_ending("failed"), "the response ended as failed"),
        (response_ending("cancelled"), "the response ended as cancelled"),
        (response("completed", response={"status": "failed"}), "the response ended as failed"),
        (response_ending(error={"message": "late"}), "late"),
    ],
)
def test_a_failed_response(ending, words):
    outcome = read(RESPONSE_START, ending)
    assert (type(outcome.error), outcome.message.error) == (StreamFailed, words)
    assert outcome.events[-1] == llm.ResponseFailed(words)


def test_a_hosted_tool_that_fails_and_new_events_are_raw_data():
    others = [
        response("mcp_call.failed", error={"message": "the tool is down"}),
        response("shell_call_output_content.delta", delta={"stdout": "x"}),
        {"type": "keepalive", "message": "still here"},
    ]
    outcome = read_whole(RESPONSE_START, *others, response_ending())
    assert outcome.raw[:3] == others
    assert outcome.events[1].type == "response.mcp_call.failed"


def test_done_does_not_stand_in_for_the_terminal_event():
    assert type(read(RESPONSE_START, DONE).error) is StreamTruncated


@pytest.mark.parametrize("is_streamed", [True, False])
def test_output_text_in_a_reasoning_item_is_no_part_of_the_answer(is_streamed):
    thought = message("Need the tool.") | {"type": "reasoning"}
    deltas = [response("reasoning_summary_text.delta", delta="Need the tool.")] * is_streamed

    outcome = read_whole(RESPONSE_START, *deltas, response_ending(output=[thought, CALL]))

    assert (outcome.message.text, outcome.message.reasoning) == ("", "Need the tool.")
