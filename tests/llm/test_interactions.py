import pytest
from google.genai.interactions import InteractionSSEEvent, Step
from pydantic import TypeAdapter

from midstream import StreamFailed, StreamTruncated, llm
from tests.llm.streams import DONE, interaction, read, read_whole, step

CITATION = {"type": "url_citation", "url": "u", "start_index": 0, "end_index": 2}
SEARCH = {"type": "google_search_call", "id": "s"}
CALL = {"type": "function_call", "id": "a", "name": "f"}
USAGE = {
    "total_input_tokens": 5,
    "total_output_tokens": 2,
    "total_cached_tokens": 3,
    "total_thought_tokens": 1,
}
ANSWER = [
    interaction("created", model="m", status="in_progress"),
    step("start", 0, type="thought"),
    step("delta", 0, type="thought_summary", content={"type": "text", "text": "Hm"}),
    step("delta", 0, type="thought_signature", signature="U0lH"),
    step("stop", 0),
    step("start", 1, **SEARCH, arguments={}),
    step("delta", 1, type="google_search_call", arguments={"queries": ["q"]}),
    step("stop", 1),
    step("start", 2, type="model_output", content=[{"type": "text", "text": "H"}]),
    step("delta", 2, type="text", text="i"),
    step("delta", 2, type="text_annotation_delta", annotations=[CITATION]),
    step("stop", 2),
    step("start", 3, **CALL, arguments={}),
    step("delta", 3, type="arguments_delta", arguments='{"x":'),
    step("delta", 3, type="arguments_delta", arguments="1}"),
    step("stop", 3),
    interaction("completed", status="requires_action", usage=USAGE),
]


def assert_the_sdk_knows(kind, values):
    for value in TypeAdapter(list[kind]).validate_python(values):
        assert not type(value).__name__.startswith("Unknown")


def test_an_ordinary_answer():
    assert_the_sdk_knows(InteractionSSEEvent, ANSWER)
    outcome = read_whole(*ANSWER, b"event: done\n" + DONE)
    message = outcome.message
    assert (outcome.dialect, message.text, message.reasoning) == ("interactions", "Hi", "Hm")
    assert message.tool_calls == [llm.ToolCall("a", "f", '{"x":1}')]
    metadata = llm.InferenceMetadata("i1", "m", "tool_use", "requires_action", 5, 2, 3, 1)
    assert outcome.events[-1] == llm.ResponseCompleted(metadata)


def test_the_turn_is_the_steps():
    turn = read_whole(*ANSWER).message.to_turn()
    text = {"type": "text", "text": "Hi", "annotations": [CITATION]}
    assert turn == [
        {"type": "thought", "summary": [{"type": "text", "text": "Hm"}], "signature": "U0lH"},
        SEARCH | {"arguments": {"queries": ["q"]}},
        {"type": "model_output", "content": [text]},
        CALL | {"arguments": {"x": 1}},
    ]
    assert_the_sdk_knows(Step, turn)
    only_at_the_end = interaction("completed", status="requires_action", steps=turn)
    assert read_whole(ANSWER[0], only_at_the_end).message.to_turn() == turn


def test_the_users_own_steps_are_not_the_answer():
    asked = step("start", 9, type="user_input"), step("delta", 9, type="text", text="Hello?")
    assert read_whole(ANSWER[0], *asked, *ANSWER[1:]).message == read_whole(*ANSWER).message


def test_the_first_version_of_the_events():
    def content(stage, index, **members):
        return {"event_type": f"content.{stage}", "index": index, **members}

    outcome = read_whole(
        interaction("start"),
        content("start", 0, content={"type": "text"}),
        content("delta", 0, delta={"type": "text", "text": "Hi"}),
        content("start", 1, content={"type": "function_call"}),
        content("delta", 1, delta=CALL | {"arguments": {"x": 1}}),
        content("stop", 1),
        interaction("complete", status="requires_action"),
    )
    assert (outcome.message.text, outcome.calls) == ("Hi", [("a", "f", '{"x":1}')])


@pytest.mark.parametrize("status", ["incomplete", "budget_exceeded", "requires_continuation"])
def test_a_limit_ends_a_whole_stream(status):
    last = read_whole(ANSWER[0], interaction("completed", status=status)).events[-1]
    assert (type(last), last.metadata.stop_reason) == (llm.ResponseIncomplete, "length")


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ({"event_type": "error", "error": {"code": "x", "message": "no"}}, "no"),
        (interaction("completed", status="failed"), "the interaction ended as failed"),
        (
            {"event_type": "interaction.status_update", "status": "cancelled"},
            "the interaction ended as cancelled",
        ),
    ],
)
def test_a_failed_interaction(last, words):
    error = read(ANSWER[0], last).error
    assert (type(error), str(error)) == (StreamFailed, words)


def test_done_does_not_stand_in_for_the_last_event():
    assert type(read(*ANSWER[:-1], DONE).error) is StreamTruncated
