import pytest

from midstream import StreamFailed, StreamTruncated, llm
from midstream.llm.checking import AnswerCheck
from tests.llm.streams import (
    DONE,
    RESPONSE_START,
    frame,
    read,
    read_whole,
    response,
    response_ending,
)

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


# For each type of part: its events, its item and the list in that, and the message's field.
PARTS = {
    "output_text": ("output_text", "message", "content", "text"),
    "refusal": ("refusal", "message", "content", "refusal"),
    "reasoning_text": ("reasoning_text", "reasoning", "content", "reasoning"),
    "summary_text": ("reasoning_summary_text", "reasoning", "summary", "reasoning"),
}
# What is left of the pieces 0 to 3, of which 1 and 2 are the halves of a character.
DAMAGE = ["123", "023", "013", "03", "012", "01", "0", "00123", "011223", "01233", "3120", "0033"]
each_statement = pytest.mark.parametrize("stated_by", ["part", "item", "ending", "all"])


def deltas(*texts, kind="output_text", index=0):
    return [response(f"{kind}.delta", output_index=index, delta=text) for text in texts]


def closing(stated_by, part_done, value):
    return {
        "part": [part_done, response_ending()],
        "item": [item("done", 0, value), response_ending()],
        "ending": [response_ending(output=[value])],
        "all": [part_done, item("done", 0, value), response_ending(output=[value])],
    }[stated_by]


@each_statement
@pytest.mark.parametrize("part", PARTS)
def test_text_whose_deltas_were_lost_or_repeated_is_as_stated(part, stated_by):
    kind, item_type, member, field = PARTS[part]
    pieces, whole = ["One ", "\ud83d", "\ude00", " two"], "One 😀 two"
    stated = {"refusal" if part == "refusal" else "text": whole}
    value = {"type": item_type, member: [{"type": part, **stated}]}
    ending = closing(stated_by, response(f"{kind}.done", output_index=0, **stated), value)
    for damage in DAMAGE:
        sent = deltas(*(pieces[int(digit)] for digit in damage), kind=kind)
        reading = read_whole if "0123".startswith(damage) else read
        outcome = reading(RESPONSE_START, item("added", 0, {"type": item_type}), *sent, *ending)
        assert (outcome.error, getattr(outcome.message, field)) == (None, whole), damage
        assert type(outcome.events[-1]) is llm.ResponseCompleted


@each_statement
def test_arguments_whose_deltas_were_lost_or_repeated_are_as_stated(stated_by):
    pieces, whole = ['{"a":"', "\ud83d", "\ude00", '"}'], '{"a":"😀"}'
    done = response("function_call_arguments.done", output_index=0, arguments=whole)
    ending = closing(stated_by, done, CALL | {"arguments": whole})
    for damage in DAMAGE:
        sent = deltas(*(pieces[int(digit)] for digit in damage), kind="function_call_arguments")
        outcome = read(RESPONSE_START, item("added", 0, CALL | {"arguments": ""}), *sent, *ending)
        assert outcome.error is None
        assert outcome.message.tool_calls == [llm.ToolCall("a", "f", whole)], damage


@pytest.mark.parametrize(
    ("stated", "text"),
    [
        ("Call 555 now", " Call 555 now\n"),
        (" Call", " Call 555 now\n"),
        ("", " Call 555 now\n"),
        ({"value": "odd"}, " Call 555 now\n"),
        ("Call *** now", "Call *** now"),
        ("Call 555 [1] now", "Call 555 [1] now"),
    ],
    ids=["trimmed", "a part", "empty", "no text", "redacted", "cited"],
)
def test_a_server_that_states_other_text_than_it_streamed_does_not_fail(stated, text):
    sent = deltas(" Call", " 555", " now\n")
    outcome = read(RESPONSE_START, *sent, response_ending(output=[message(stated)]))
    assert (outcome.error, outcome.message.text) == (None, text)
    check = AnswerCheck("responses")
    for payload in (RESPONSE_START, *sent, response_ending(output=[message(stated)])):
        check.see(frame(payload).rstrip())
    assert check.whole


def test_items_that_close_late_or_are_missing_from_the_ending_are_read_once():
    sent = [event for index, text in enumerate("abc") for event in deltas(text, index=index)]
    opened = [item("added", index, message("")) for index in range(3)]
    closed = [item("done", index, message("abc"[index])) for index in (2, 0, 0, 1)]
    ending = response_ending(output=[message("a"), message("c")])
    assert read_whole(*opened, *sent, *closed, ending).message.text == "abc"


@pytest.mark.parametrize(
    ("kinds", "reasoning"),
    [(["reasoning_text"], "raw"), (["reasoning_text", "reasoning_summary_text"], "rawsum")],
)
def test_only_the_reasoning_that_was_streamed_is_restated(kinds, reasoning):
    summary, content = ({"type": "summary_text", "text": "sum"}, {"type": "reasoning_text"})
    value = {"type": "reasoning", "summary": [summary], "content": [content | {"text": "raw"}]}
    sent = [event for kind in kinds for event in deltas("w", kind=kind)]
    assert read(*sent, response_ending(output=[value])).message.reasoning == reasoning


def test_restated_text_keeps_an_earlier_response_and_the_places_of_other_items():
    search = {"type": "web_search_call", "id": "ws"}
    outcome = read(
        RESPONSE_START,
        *deltas("0"),
        response_ending(output=[message("0")]),
        response("created", response={"id": "r2"}),
        *deltas("a"),
        item("done", 0, message("ab")),
        item("done", 1, search),
        *deltas("d", index=2),
        item("done", 2, message("cd")),
        response_ending(),
    )
    assert (outcome.error, outcome.message.text) == (None, "0abcd")
    assert outcome.message.carry_over == [llm.CarryOver(search, 3, 0)]


def test_a_failed_response_keeps_what_was_streamed():
    outcome = read(*deltas("Hi"), response_ending("failed", output=[message("Withheld")]))
    assert (type(outcome.error), outcome.message.text) == (StreamFailed, "Hi")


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
